"""A class or function that a setting names, with the arguments that are bound to it."""

import dataclasses
import functools
import pkgutil
from typing import Any

from cctl_tf.errors import UserError

# What this process was handed directly, which may have no import path: a class in a notebook, say.
_HANDED: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class Reference:
    """What `@Mine` and `Mine.depth = 7` say in gin, in a form that can be stored.

    Attributes:
        path: Where to import it from, as "package.module:Name".
        selector: Its name in gin; empty if it has none.
        called: Whether it stands for the result of a call, as `@Mine()` does.
    """

    path: str
    selector: str = ""
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    called: bool = False

    @classmethod
    def to(cls, target: Any, **others: Any) -> "Reference":
        path = f"{target.__module__}:{target.__qualname__}"
        _HANDED[path] = target
        return cls(path, **others)

    @classmethod
    def restore(cls, value: Any) -> Any:
        """Turns the dicts that references were stored as back into references."""
        if isinstance(value, dict) and value.keys() == {field.name for field in dataclasses.fields(cls)}:
            arguments = {name: cls.restore(one) for name, one in value["arguments"].items()}
            return cls(value["path"], value["selector"], arguments, value["called"])
        return value

    def resolve(self) -> Any:
        try:
            target = _HANDED.get(self.path) or pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"cannot import {self.path!r}: {error}") from error
        arguments = {name: one.resolve() if isinstance(one, Reference) else one for name, one in self.arguments.items()}
        bound = functools.partial(target, **arguments) if arguments else target
        return bound() if self.called else bound

    def __repr__(self) -> str:
        """As gin spells it."""
        if not self.selector:
            return repr(self.path)
        return f"@{self.selector}()" if self.called else f"@{self.selector}"

    def gin_lines(self) -> list[str]:
        """The import and the bindings that it needs in a gin file."""
        module = self.path.partition(":")[0]
        lines = [f"import {module}"] if self.selector and module != "__main__" else []
        for name, value in self.arguments.items():
            lines += value.gin_lines() if isinstance(value, Reference) else []
            lines.append(f"{self.selector}.{name} = {value!r}")
        return lines
