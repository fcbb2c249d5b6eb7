"""Gin files and bindings, to `Settings` and `Logs`."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin

from cctl_tf.errors import UserError, nearest
from cctl_tf.settings import METHODS, Logs, Reading, Settings, bindings

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the files inside the package, and a checkout beside it.
PACKAGED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "gin"
_SECTIONS: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(Settings) if dataclasses.is_dataclass(f.type)}
for _class in (Logs, Reading, Settings, *_SECTIONS.values()):
    _nested = [field.name for field in dataclasses.fields(_class) if dataclasses.is_dataclass(field.type)]
    gin.external_configurable(_class, module="cctl_tf", denylist=_nested or None)
gin.add_config_file_search_path(str(PACKAGED))


def _find(name: str) -> str:
    for path in (Path(name), PACKAGED / name, PACKAGED / f"{name}.gin"):
        if path.is_file():
            return str(path)
    known = [*(path.stem for path in PACKAGED.glob("*.gin")), *map(str, Path(name).parent.glob("*.gin"))]
    raise UserError(f"{name}: no such gin file; {nearest(name, known)}")


def parse(gin_files: Sequence[str | os.PathLike[str]], gin_params: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The values bound to each class. Gin's own state is left empty."""
    paths = [_find(os.fspath(name)) for name in gin_files]
    try:
        for place, text in enumerate([*paths, *gin_params]):
            try:
                gin.parse_config_file(text) if place < len(paths) else gin.parse_config(text)
            except Exception as error:  # Gin lets the tokenizer's and Python's own errors through.
                raise UserError(f"{text}: {_explain(error)}") from error
        if scoped := re.search(r"^[\w/]+/\w+\.\w+", gin.config_str(), re.MULTILINE):
            raise UserError(f"{scoped[0]}: settings take no scope")
        names = (cls.__name__ for cls in (Logs, Reading, Settings, *_SECTIONS.values()))
        return {name: dict(gin.get_bindings(f"cctl_tf.{name}")) for name in names}
    except (TypeError, ValueError) as error:
        raise UserError(f"a gin macro or reference has no value: {' '.join(str(error).split())[-200:]}") from error
    finally:
        gin.clear_config()


def _explain(error: Exception) -> str:
    known, message = bindings(Logs()) | bindings(Settings()), str(error)
    if unknown := re.search(r"Configurable '(\w+)' doesn't have a parameter named '(\w+)'", message):
        name = ".".join(unknown.groups())
        return f"there is no setting {name}; {nearest(name, known)}"
    if unknown := re.search(r"No configurable matching '([^']+)'", message):
        return f"there is no section {unknown[1]}; {nearest(unknown[1], (name.split('.')[0] for name in known))}"
    cause = "a value cannot be read" if "malformed node" in message else message.splitlines()[0]
    return f"{cause} (expected Section.name = value, with text in quotes)"


def load(
    method: str | None, gin_files: Sequence[str | os.PathLike[str]], gin_params: Sequence[str], flags: Mapping[str, Any]
) -> tuple[Logs, Settings]:
    """`gin_files` come first, then `gin_params`, then `flags`.

    What files of another method, such as a run's config.gin, say of the method's own settings is left out.
    """
    filed, bound = parse(gin_files, ())["Settings"].get("method"), parse(gin_files, gin_params)
    method = method or bound["Settings"].get("method", Settings.method)
    if method not in METHODS:
        raise UserError(f"--method cannot be {method!r}; {nearest(str(method), METHODS)}")
    if filed not in (None, method):
        bound["Transfer"] = parse(gin_files, [*(f"Transfer.{name} = None" for name in METHODS[method]), *gin_params])[
            "Transfer"
        ]

    def build(cls: Any, **others: Any) -> Any:
        given = {field.name: flags[field.name] for field in dataclasses.fields(cls) if field.name in flags}
        return cls(**bound[cls.__name__] | given | others)

    sections = {name: cls(**bound[cls.__name__]) for name, cls in _SECTIONS.items()}
    return build(Logs, reading=build(Reading)), build(Settings, method=method, **sections)


def load_settings(
    method: str | None = None,
    gin_files: Sequence[str | os.PathLike[str]] = (),
    gin_params: Sequence[str] = (),
    seed: int | None = None,
) -> Settings:
    """A method's settings (cctl's by default), changed by gin files and bindings such as "Network.backbone = 'dcn'"."""
    return load(method, gin_files, gin_params, {} if seed is None else {"seed": seed})[1]
