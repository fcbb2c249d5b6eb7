"""Turns gin files and bindings into `Settings` and `Logs`.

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
_SETTING_NAMES = list(bindings(Logs()) | bindings(Settings()))  # Each is "Section.field".
_SECTIONS = {name.split(".")[0] for name in _SETTING_NAMES}
# The settings whose values each method chooses for itself, unless they are bound.
_METHOD_SETTINGS = [f"Transfer.{name}" for name in METHODS["cctl"]]

GinFiles = Sequence[str | os.PathLike[str]]


@dataclasses.dataclass(frozen=True)
class _Macro:
    """A use of `%name`, whose value may be given later in the files."""

    name: str


class _Delegate(config_parser.ParserDelegate):
    """Has gin's parser return placeholders for references and macros, which are looked up once all is read."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference("", scoped_configurable_name, called=evaluate)

    def macro(self, macro_name: str) -> _Macro:
        return _Macro(macro_name)


def _find_gin_file(name: str) -> Path:
    """Takes `name` as a path, or else as the name of a packaged file, with or without its suffix."""
    for path in (Path(name), PACKAGED / name, PACKAGED / f"{name}.gin"):
        if path.is_file():
            return path
    packaged = [path.stem for path in PACKAGED.glob("*.gin")]
    neighbours = [str(path) for path in Path(name).parent.glob("*.gin")]
    raise UserError(f"{name}: no such gin file; {nearest(name, packaged + neighbours)}")


def _configurable(selector: str) -> Any:
    try:
        return gin.get_configurable(selector)
    except (KeyError, ValueError):
        raise UserError(
            f"there is no section or configurable {selector}; {nearest(selector, sorted(_SECTIONS))} "
            "(a class of your own needs @gin.configurable, and an `import` of its module)"
        ) from None


class _Bindings:
    """Collects the statements of gin texts. A later statement overrides an earlier one."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self._macros: dict[str, Any] = {}
        self._arguments: dict[Any, dict[str, Any]] = {}  # By the user's configurable that they are bound to

    def read(self, text: str, name: str, including: tuple[Path, ...] = ()) -> None:
        """Reads gin text, which messages call `name`. `including` is the chain of files that led to it."""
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
        path = _find_gin_file(name).resolve()
        if path in including:
            raise UserError(f"{name} includes itself")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        self.read(text, name, (*including, path))

    def _bind(self, statement: config_parser.BindingStatement) -> None:
        """Records `selector.argument = value`, or the macro `selector = value`."""
        if statement.scope:
            raise UserError(f"{statement.scope}/{statement.selector}: settings take no scope")
        section = statement.selector.removeprefix("cctl_tf.")
        if not statement.arg_name:
            self._macros[statement.selector] = statement.value
        elif section in _SECTIONS:
            self._bind_setting(f"{section}.{statement.arg_name}", statement.value)
        else:
            self._bind_argument(statement.selector, statement.arg_name, statement.value)

    def _bind_setting(self, name: str, value: Any) -> None:
        if name not in _SETTING_NAMES:
            raise UserError(f"there is no setting {name}; {nearest(name, _SETTING_NAMES)}")
        self.settings[name] = value

    def _bind_argument(self, selector: str, argument: str, value: Any) -> None:
        """Records an argument of a class or function that the user has made configurable."""
        target = _configurable(selector)
        parameters = inspect.signature(target).parameters
        takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if argument not in parameters and not takes_any_keyword:
            raise UserError(f"{selector} has no parameter {argument!r}; {nearest(argument, parameters)}")
        self._arguments.setdefault(target, {})[argument] = value

    def values(self) -> dict[str, Any]:
        """Returns the settings that were bound, with their macros and references looked up."""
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
        arguments = {name: self._resolve(argument) for name, argument in bound.items()}
        return Reference.to(target, selector=value.selector, arguments=arguments, called=value.called)


def parse(gin_files: GinFiles, gin_params: Sequence[str], method: str | None = None) -> dict[str, Any]:
    """Returns the values that are bound, by their gin names. `gin_params` override `gin_files`.

    A file may name a method and list that method's own settings, as a run's config.gin does. If `method` or
    `gin_params` choose another method, those settings are dropped, so that the chosen method takes effect.
    """
    bound = _Bindings()
    for name in gin_files:
        bound.read_file(os.fspath(name))
    from_files = bound.settings

    bound.settings = {}
    for text in gin_params:
        bound.read(text, name=text)
    from_params = bound.settings

    method_in_files = from_files.get("Settings.method")
    chosen_method = method or from_params.get("Settings.method", method_in_files)
    if method_in_files is not None and method_in_files != chosen_method:
        from_files = {name: value for name, value in from_files.items() if name not in _METHOD_SETTINGS}
    bound.settings = from_files | from_params
    return bound.values()


def load(
    method: str | None, gin_files: GinFiles, gin_params: Sequence[str], flags: Mapping[str, Any]
) -> tuple[Logs, Settings]:
    """Builds the logs and settings. `gin_params` override `gin_files`, and `method` and `flags` override both."""
    values = parse(gin_files, gin_params, method)
    for name in _SETTING_NAMES:
        section, field = name.split(".")
        has_flag = section in ("Logs", "Reading") or name == "Settings.seed"
        if has_flag and field in flags:
            values[name] = flags[field]
    method = method or values.get("Settings.method", Settings.method)
    values["Settings.method"] = method
    if method not in METHODS and "Transfer.rows" not in values:
        raise UserError(f"--method cannot be {method!r}; {nearest(str(method), METHODS)}")
    # `Settings()` has filled these in for the default method. Unset, they are filled in again for the chosen one.
    unset = dict.fromkeys(_METHOD_SETTINGS) | {"Transfer._filled": ()}
    logs = with_bindings(Logs(), values)
    settings = with_bindings(Settings(), unset | values)
    return logs, settings


@checked
def load_settings(
    method: str | None = None, gin_files: GinFiles = (), gin_params: Sequence[str] = (), seed: int | None = None
) -> Settings:
    """Returns a method's settings, cctl's by default, as changed by gin files and bindings.

    A binding is a text such as "Network.backbone = 'dcn'".
    """
    if isinstance(gin_files, str):
        gin_files = [gin_files]
    if isinstance(gin_params, str):
        gin_params = [gin_params]
    flags = {} if seed is None else {"seed": seed}
    _, settings = load(method, gin_files, gin_params, flags)
    return settings
