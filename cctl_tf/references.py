"""A class or function that a setting names, with the arguments that are bound to it."""

import dataclasses
import functools
import pkgutil
from typing import Any

from cctl_tf.errors import UserError

# The objects that this process has made references to, by path. They are kept because some cannot be imported
# again, such as a class that was defined in a notebook.
_KNOWN_TARGETS: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class Reference:
    """What `@Mine` and `Mine.depth = 7` say in gin, in a form that can be stored.

    Attributes:
        path: Where to import it from, as "package.module:Name".
        selector: Its name in gin; empty if it has none.
        arguments: The keyword arguments that are bound to it, which may be references too.
        called: Whether it stands for the result of a call, as `@Mine()` does.
    """

    path: str
    selector: str = ""
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    called: bool = False

    @classmethod
    def to(cls, target: Any, **others: Any) -> "Reference":
        """Returns a reference to a class or function. `others` are the remaining attributes."""
        path = f"{target.__module__}:{target.__qualname__}"
        _KNOWN_TARGETS[path] = target
        return cls(path, **others)

    @classmethod
    def restore(cls, value: Any) -> Any:
        """Turns the dicts that references were stored as back into references."""
        if isinstance(value, dict) and value.keys() == {field.name for field in dataclasses.fields(cls)}:
            arguments = {name: cls.restore(argument) for name, argument in value["arguments"].items()}
            return cls(value["path"], value["selector"], arguments, value["called"])
        return value

    def resolve(self) -> Any:
        """Imports the target and binds its arguments. If `called`, it returns the result of calling that."""
        try:
            target = _KNOWN_TARGETS.get(self.path) or pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"cannot import {self.path!r}: {error}") from error
        arguments = {
            name: value.resolve() if isinstance(value, Reference) else value for name, value in self.arguments.items()
        }
        bound = functools.partial(target, **arguments) if arguments else target
        return bound() if self.called else bound

    def __repr__(self) -> str:
        """Spells the reference as a gin file would."""
        if not self.selector:
            return repr(self.path)
        return f"@{self.selector}()" if self.called else f"@{self.selector}"

    def gin_lines(self) -> list[str]:
        """Returns the import and the bindings that it needs in a gin file."""
        module = self.path.partition(":")[0]
        lines = [f"import {module}"] if self.selector and module != "__main__" else []
        for name, value in self.arguments.items():
            if isinstance(value, Reference):
                lines += value.gin_lines()
            lines.append(f"{self.selector}.{name} = {value!r}")
        return lines
