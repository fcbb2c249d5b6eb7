"""Classes that are found by name, so that a new one takes one new file."""

import importlib
import pkgutil
from typing import Any

from cctl_tf.errors import UserError, nearest
from cctl_tf.references import Reference


class Registry:
    """The classes of one role. Those in the modules of `package` are found, and others once they are imported."""

    def __init__(self, role: str, package: str) -> None:
        self._role, self._package, self._classes = role, package, dict[str, Any]()
        self._searched = False

    def add(self, name: str, cls: Any) -> None:
        self._classes[name] = cls

    def all(self) -> dict[str, Any]:
        if not self._searched:
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")
            self._searched = True
        return self._classes

    def find(self, name: str | Reference) -> Any:
        """By its name, by a reference, or by an import path such as "package.module:Class"."""
        if isinstance(name, Reference):
            return name.resolve()
        if ":" in name:
            return Reference(name).resolve()
        if name not in self.all():
            raise UserError(f"there is no {self._role} {name!r}; {nearest(name, self.all())}")
        return self._classes[name]
