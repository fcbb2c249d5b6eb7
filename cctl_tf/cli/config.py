"""Gin files and bindings, to `Settings` and `Logs`.

Gin's parser reads them, but nothing is bound in gin itself, so a host program's own bindings stay as they are.
"""

import dataclasses
import importlib
import inspect
import os
import tokenize
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
from gin import config_parser

from cctl_tf.arguments import checked
from cctl_tf.errors import UserError, nearest
from cctl_tf.references import Reference
from cctl_tf.settings import METHODS, Logs, Settings, bindings, with_bindings

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the files inside the package, and a checkout beside it.
PACKAGED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "gin"
_KNOWN = list(bindings(Logs()) | bindings(Settings()))
_SECTIONS = {name.split(".")[0] for name in _KNOWN}

GinFiles = Sequence[str | os.PathLike[str]]


@dataclasses.dataclass(frozen=True)
class _Macro:
    name: str


class _Delegate(config_parser.ParserDelegate):
    """Leaves references and macros to be looked up once all is read."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference("", scoped_configurable_name, called=evaluate)

    def macro(self, macro_name: str) -> _Macro:
        return _Macro(macro_name)


def _find(name: str) -> Path:
    for path in (Path(name), PACKAGED / name, PACKAGED / f"{name}.gin"):
        if path.is_file():
            return path
    known = [*(path.stem for path in PACKAGED.glob("*.gin")), *map(str, Path(name).parent.glob("*.gin"))]
    raise UserError(f"{name}: no such gin file; {nearest(name, known)}")


def _configurable(selector: str) -> Any:
    try:
        return gin.get_configurable(selector)
    except (KeyError, ValueError):
        raise UserError(
            f"there is no section or configurable {selector}; {nearest(selector, sorted(_SECTIONS))} "
            "(a class of your own needs @gin.configurable, and an `import` of its module)"
        ) from None


class _Bindings:
    """What gin texts say. Later statements win."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self._macros: dict[str, Any] = {}
        self._arguments: dict[Any, dict[str, Any]] = {}

    def read(self, text: str, name: str, including: tuple[Path, ...] = ()) -> None:
        try:
            for statement in config_parser.ConfigParser(text, _Delegate()):
                if isinstance(statement, config_parser.IncludeStatement):
                    self.read_file(statement.filename, including)
                elif isinstance(statement, config_parser.ImportStatement):
                    importlib.import_module(statement.module)
                elif isinstance(statement, config_parser.BindingStatement):
                    self._bind(statement)
        except (SyntaxError, tokenize.TokenError) as error:
            raise UserError(f"{name}: cannot be read; expected Section.name = value, with text in quotes") from error
        except (UserError, ImportError) as error:
            raise UserError(f"{name}: {error}") from error

    def read_file(self, name: str, including: tuple[Path, ...] = ()) -> None:
        if (path := _find(name).resolve()) in including:
            raise UserError(f"{name} includes itself")
        self.read(path.read_text(encoding="utf-8-sig", errors="replace"), name, (*including, path))

    def _bind(self, statement: config_parser.BindingStatement) -> None:
        selector, argument = statement.selector, statement.arg_name
        if statement.scope:
            raise UserError(f"{statement.scope}/{selector}: settings take no scope")
        if not argument:
            self._macros[selector] = statement.value
        elif (section := selector.removeprefix("cctl_tf.")) in _SECTIONS:
            if (name := f"{section}.{argument}") not in _KNOWN:
                raise UserError(f"there is no setting {name}; {nearest(name, _KNOWN)}")
            self.settings[name] = statement.value
        else:
            parameters = inspect.signature(target := _configurable(selector)).parameters
            if argument not in parameters and not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
                raise UserError(f"{selector} has no parameter {argument!r}; {nearest(argument, parameters)}")
            self._arguments.setdefault(target, {})[argument] = statement.value

    def values(self) -> dict[str, Any]:
        """The settings that were bound, with their macros and references looked up."""
        return {name: self._resolve(value) for name, value in self.settings.items()}

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, _Macro):
            if value.name not in self._macros:
                raise UserError(f"the gin macro %{value.name} has no value")
            return self._resolve(self._macros[value.name])
        if isinstance(value, list | tuple):
            return type(value)(map(self._resolve, value))
        if not isinstance(value, Reference):
            return value
        target = _configurable(value.selector)
        bound = gin.get_bindings(value.selector) | self._arguments.get(target, {})
        arguments = {name: self._resolve(one) for name, one in bound.items()}
        return Reference.to(target, selector=value.selector, arguments=arguments, called=value.called)


def parse(gin_files: GinFiles, gin_params: Sequence[str], method: str | None = None) -> dict[str, Any]:
    """The values that are bound, by their gin names. `gin_params` win over `gin_files`.

    What files of another method than `method`, such as a run's config.gin, say of that method's settings is left out.
    """
    bound = _Bindings()
    for name in gin_files:
        bound.read_file(os.fspath(name))
    filed, from_files = bound.settings.get("Settings.method"), bound.settings
    bound.settings = {}
    for text in gin_params:
        bound.read(text, text)
    if filed not in (None, method or bound.settings.get("Settings.method", filed)):
        own = {f"Transfer.{name}" for name in METHODS["cctl"]}
        from_files = {name: value for name, value in from_files.items() if name not in own}
    bound.settings = from_files | bound.settings
    return bound.values()


def load(
    method: str | None, gin_files: GinFiles, gin_params: Sequence[str], flags: Mapping[str, Any]
) -> tuple[Logs, Settings]:
    """`gin_files` come first, then `gin_params`, then `method` and the `flags`."""
    values = parse(gin_files, gin_params, method)
    for name in _KNOWN:
        section, field = name.split(".")
        if field in flags and (section in ("Logs", "Reading") or name == "Settings.seed"):
            values[name] = flags[field]
    values["Settings.method"] = method = method or values.get("Settings.method", Settings.method)
    if method not in METHODS and "Transfer.rows" not in values:
        raise UserError(f"--method cannot be {method!r}; {nearest(str(method), METHODS)}")
    open_ones = dict.fromkeys(f"Transfer.{name}" for name in METHODS["cctl"])
    return with_bindings(Logs(), values), with_bindings(Settings(), open_ones | {"Transfer._filled": ()} | values)


@checked
def load_settings(
    method: str | None = None, gin_files: GinFiles = (), gin_params: Sequence[str] = (), seed: int | None = None
) -> Settings:
    """A method's settings (cctl's by default), changed by gin files and bindings such as "Network.backbone = 'dcn'"."""
    gin_files = [gin_files] if isinstance(gin_files, str) else gin_files
    gin_params = [gin_params] if isinstance(gin_params, str) else gin_params
    return load(method, gin_files, gin_params, {} if seed is None else {"seed": seed})[1]
