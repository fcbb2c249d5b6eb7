"""Classes that are found by name, so that a new one takes one new file."""

import importlib
import pkgutil
from typing import Any

from cctl_tf.errors import UserError, nearest
from cctl_tf.references import Reference


class Registry:
    """Maps names to the classes of one role, such as the kinds of column.

    A class is added when its module is imported. The modules of `package` are imported at the first look-up; a class
    that is defined elsewhere is known once the user has imported it.
    """

    def __init__(self, role: str, package: str) -> None:
        self._role = role
        self._package = package
        self._classes: dict[str, Any] = {}
        self._package_imported = False

    def add(self, name: str, cls: Any) -> None:
        self._classes[name] = cls

    def all(self) -> dict[str, Any]:
        """Returns every known class by its name."""
        if not self._package_imported:
            package = importlib.import_module(self._package)
            for module in pkgutil.iter_modules(package.__path__):
                importlib.import_module(f"{self._package}.{module.name}")
            self._package_imported = True
        return self._classes

    def find(self, name: str | Reference) -> Any:
        """Returns the class for a name, a reference, or an import path such as "package.module:Class"."""
        if isinstance(name, Reference):
            return name.resolve()
        if ":" in name:
            return Reference(name).resolve()
        if name not in self.all():
            raise UserError(f"there is no {self._role} {name!r}; {nearest(name, self.all())}")
        return self._classes[name]
