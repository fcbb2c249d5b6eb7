"""Everything that can be set, as plain dataclasses.

`Logs` and `Reading` say what to read, and each of their fields is a flag. The sections of `Settings` say how to
train. All of them are gin configurables under their class names.
"""

import dataclasses
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

from cctl_tf.errors import UserError, nearest
from cctl_tf.references import Reference
from cctl_tf.spec import MAX_SOURCES, Column, Task, declare, fold_name, join_names, parse_names, quote_name

# What each method makes of the `Transfer` settings that are left open.
_CCTL = {"rows": "selected", "statistics": True, "control": True, "credit": True, "guard": True, "adaptive": True}
METHODS: dict[str, dict[str, Any]] = {
    "cctl": _CCTL,
    "paper": _CCTL | {"statistics": False, "control": False, "credit": False, "guard": False, "adaptive": False},
    "target_only": _CCTL | {"rows": "none", "statistics": False, "control": False},
    "pooled": _CCTL | {"rows": "pooled", "control": False},
    "finetune": _CCTL | {"rows": "pretrained", "control": False},
}
STRATEGIES = ("auto", "single", "mirrored", "multi_worker", "parameter_server", "tpu")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_CLICK_FILES = ("target_clicks", "source_clicks")
# Flags of `Logs`, each with those that cannot go with it
_EXCLUSIVE = {
    "events": ("label", "label_threshold", "negative_rate", "baseline", *_CLICK_FILES),
    "source_events": ("source_clicks",),
    "positive": ("label_threshold", "impressions"),
    "impressions": ("label_threshold", *_CLICK_FILES),
}


def _option(default: Any, text: str, **limits: Any) -> Any:
    return dataclasses.field(default=default, metadata={"help": text, **limits})


def _unescaped(escape: re.Match[str]) -> str:
    return escape[0].encode().decode("unicode_escape")


def is_frame(value: Any) -> bool:
    """Whether it is an Arrow table, a pandas or Polars frame, or the like."""
    return hasattr(value, "__arrow_c_stream__") or hasattr(value, "collect_schema")


def _rows(text: str) -> Any:
    """A field that takes files or, in Python, a frame."""
    return _option("", text, rows=True)


def _names(text: str, has_kinds: bool = False) -> Any:
    """A field that takes comma-separated text or, in Python, a list."""
    return _option("", text, has_kinds=has_kinds)


def as_text(names: Any, has_kinds: bool = False) -> Any:
    """Turns a list of names into comma-separated text, and a dict into `key=value,...`. All else stays as it is."""
    if isinstance(names, Mapping):
        separator = ":" if has_kinds else "="
        return ",".join(f"{quote_name(str(name))}{separator}{join_names([other])}" for name, other in names.items())
    is_list = isinstance(names, Collection) and not isinstance(names, str | bytes | Set)  # A set has no first name.
    return join_names(names, has_kinds) if is_list and getattr(names, "ndim", 1) == 1 else names


def are_paths(value: Any) -> bool:
    """Whether it is a list of paths."""
    is_list = isinstance(value, list | tuple) and bool(value)
    return is_list and all(isinstance(entry, str | os.PathLike) for entry in value)


def _as_rows(name: str, value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if name == "Logs.source" and isinstance(value, list | tuple):
        return (
            tuple(_as_rows("Each source", source) for source in value) if len(value) != 1 else _as_rows(name, value[0])
        )
    if name == "Logs.source" and isinstance(value, dict):
        return {str(key): _as_rows("Each source", source) for key, source in value.items()}
    if are_paths(value):
        return ",".join(map(os.fspath, value))
    if not is_frame(value):
        raise UserError(f"{name} must be a path or a frame, not {type(value).__name__}")
    return value


def _checked_value(name: str, value: Any, expected: Any, limits: Mapping[str, Any]) -> Any:
    """Checks one field's value against its type and limits, and returns it in the form that is stored."""
    if expected == tuple[int, ...]:
        return _as_sizes(name, value)
    if "rows" in limits:
        return _as_rows(name, value)
    if "has_kinds" in limits:
        value = as_text(value, limits["has_kinds"])
    if "component" in limits:
        value = _as_component(value)
    if type(value) is int and isinstance(0.0, expected):
        value = float(value)
    if not isinstance(value, expected):
        raise UserError(f"{name} must be of type {getattr(expected, '__name__', expected)}, got {value!r}")
    if "choices" in limits and value is not None and value not in limits["choices"]:
        raise UserError(f"{name} cannot be {value!r}; {nearest(value, filter(None, limits['choices']))}")
    if isinstance(value, int | float):
        _check_range(name, value, limits)
    if "escapes" in limits:
        return re.sub(r"\\(t|[0-7]{1,3}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})", _unescaped, value)
    return value


def _as_sizes(name: str, value: Any) -> tuple[int, ...]:
    if not (isinstance(value, list | tuple) and value and all(type(size) is int and size > 0 for size in value)):
        raise UserError(f"{name} must be a list of positive whole numbers, got {value!r}")
    return tuple(value)


def _as_component(value: Any) -> Any:
    """Turns a class into a reference to it, and a reference that has no gin selector into its import path."""
    value = Reference.to(value) if isinstance(value, type) else Reference.restore(value)
    return value.path if isinstance(value, Reference) and not value.selector else value


def _check_range(name: str, value: float, limits: Mapping[str, Any]) -> None:
    low = limits.get("least", 0)
    high = limits.get("most", math.inf)
    if not (low <= value <= high and value > limits.get("above", -math.inf)):
        start = f"above {limits['above']}" if "above" in limits else f"at least {low}"
        end = f" and at most {high}" if high < math.inf else ""
        raise UserError(f"{name} must be {start}{end}, got {value!r}")


@dataclasses.dataclass(frozen=True)
class _Checked:
    """Checks each field's type, and its `least`, `above`, `most` and `choices`."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name = f"{type(self).__name__}.{field.name}"
            value = _checked_value(name, getattr(self, field.name), field.type, field.metadata)
            object.__setattr__(self, field.name, value)  # The dataclass is frozen.


@dataclasses.dataclass(frozen=True)
class Reading(_Checked):
    """How files become rows."""

    format: str = _option(
        "",
        "csv, json, parquet or tfrecord, where a file's name does not tell.",
        choices=("", "csv", "json", "parquet", "tfrecord"),
    )
    delimiter: str = _option("", "An unusual separator of delimited text, such as :: or \\037.", escapes=True)
    encoding: str = _option("utf-8", "The encoding of text files: any that Python knows.")
    column_names: str = _names("The columns of logs that have no header: a,b,c.")
    time_format: str = _option("", "A strptime format for times that are ambiguous or unusual, such as %d/%m/%Y.")
    decimal_mark: str = _option(
        "", "A point or a comma, for numbers whose thousands are separated by the other.", choices=("", ".", ",")
    )
    user_table: Any = _rows("Files to join on the first user column.")
    user_table_columns: str = _names("The columns of a user table that has no header.")
    item_table: Any = _rows("Files to join on the first item column.")
    item_table_columns: str = _names("The columns of an item table that has no header.")
    quoting: str = _option(
        "",
        "How quotes inside cells are written: double, backslash or none. By default, whichever reads most rows.",
        choices=("", "double", "backslash", "none"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "a".encode(self.encoding)
        except LookupError as error:
            raise UserError(f"--encoding={self.encoding} is no encoding that Python knows") from error


@dataclasses.dataclass(frozen=True)
class Logs(_Checked):
    """The logs of both domains, and what their columns mean."""

    source: Any = _rows(
        "A big surface's logs: files, globs or folders (comma-separated), or tfds:NAME. Repeat it for several sources."
    )
    target: Any = _rows("The logs of the surface to predict for. Leave it out if that has none yet.")
    valid: Any = _rows("Target rows to validate on. Without it, the target is split 80/10/10.")
    test: Any = _rows("Target rows to test on. Their figures come from before any refit, and steer no training.")
    label: str = _names(
        "The column to predict, 0/1 or true/false; or several, of which the first decides stopping and the export."
    )
    label_threshold: float | None = _option(
        None, "Read ratings as 1 from this value up. Labels of 0 and 1 stay.", least=-math.inf
    )
    user: str = _names("User columns, as name[:kind],... The first is the user id.", has_kinds=True)
    item: str = _names(
        "Item columns, likewise. Kinds: id, hashed, numeric, tags, sequence, vector, text.", has_kinds=True
    )
    context: str = _names("Other columns, likewise.", has_kinds=True)
    shared: str = _names("Columns whose ids mean the same thing in both domains.", has_kinds=True)
    time: str = _option("", "The column of times. It orders the split and gives each user a history.")
    weight: str = _option("", "A column of row weights.")
    training_only: str = _names("Columns such as position: learnt from, but not asked for at serving.", has_kinds=True)
    list_separator: str = _option("", "What separates the parts of lists. By default, a bar.", escapes=True)
    source_names: str = _names("Columns that the source names differently: user_id=uid,click=clk.")
    domain_column: str = _option("", "In one log of both domains, the column that tells them apart.")
    target_values: str = _names("The values of the domain column that make a row the target's: a,b.")
    source_values: str = _names("The values that make a row the source's. By default, all others.")
    negative_rate: float = _option(1.0, "The share of the target's non-clicks kept by down-sampling.", above=0, most=1)
    valid_negative_rate: float | None = _option(
        None, "The same for --valid. By default 1 or --negative_rate, as its click rate shows.", above=0, most=1
    )
    test_negative_rate: float | None = _option(None, "The same for --test.", above=0, most=1)
    stream: bool = _option(False, "Tell files apart by their size and start, which saves a pass over them.")
    reading: Reading = dataclasses.field(default_factory=Reading)
    source_column: str = _option("", "A column of the source whose values are sources of their own.")
    group: str = _option("", "The column that says which rows were shown together, such as a request id.")
    baseline: str = _option("", "A column with the score of the model in production, to compare with.")
    slices: str = _names("Columns to break the figures down by. They need not be features.")
    events: bool = _option(False, "Every row of every log is something that a user did, and there is no --label.")
    source_events: bool = _option(False, "The same for sources that have no non-clicks, beside a target with labels.")
    positive: str = _names("The values of the label column that are clicks: a,b. All others are impressions.")
    target_clicks: Any = _rows("Clicks that are logged apart from the target's impressions, which then need no label.")
    source_clicks: Any = _rows("The same for the sources.")
    impressions: str = _option("", "The column of impressions, where the label is a number of clicks out of those.")
    update_every: str = _option("", "How often `update` will run, such as 30m, 1h or 1d. Training then matches that.")

    @property
    def update_seconds(self) -> float:
        """--update_every, or 0."""
        if not self.update_every:
            return 0.0
        match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([smhd])\s*", self.update_every.lower())
        if not match or not float(match[1]):
            raise UserError(f"--update_every must be a number with s, m, h or d, such as 1h; got {self.update_every!r}")
        return float(match[1]) * _SECONDS[match[2]]

    def gives(self, name: str) -> bool:
        """Whether a field is set. A frame has no truth value of its own."""
        value = getattr(self, name)
        return is_frame(value) or bool(value)

    @property
    def separator(self) -> str:
        return self.list_separator or "|"

    def task(self) -> Task:
        """What the fields declare, once they are seen to fit together."""
        if not self.gives("target") and (self.domain_column or not self.source_specs):
            raise UserError("--target is required, unless --source is given alone for a surface with no logs yet")
        if not self.gives("target") and (self.gives("valid") or self.gives("test")):
            raise UserError("--valid and --test need --target")
        self._check_labelling()
        if self.update_seconds and not self.time:
            raise UserError("--update_every needs --time")
        if bool(self.domain_column) != bool(self.target_values) or (self.source_values and not self.domain_column):
            raise UserError("--domain_column and --target_values go together")
        if len(self.source_specs) > MAX_SOURCES:
            raise UserError(f"{len(self.source_specs)} sources are given; the limit is {MAX_SOURCES}")
        if self.source_column and len(self.source_specs) > 1:
            raise UserError("--source_column splits one --source; separate its files with commas")
        columns = declare((self.user, self.item, self.context), self.shared, self.training_only)
        labels = tuple(parse_names(self.label)) or (self._unnamed_label(columns),)
        slices = tuple(parse_names(self.slices))
        task = Task(columns, labels, self.time, self.weight, self.group, self.baseline, slices)
        known = [*task.names, self.domain_column, self.impressions]
        unused = self.renames().keys() - map(fold_name, known)
        if unused:
            name = next(iter(unused))
            raise UserError(f"--source_names renames {name!r}, which is not used; {nearest(name, filter(None, known))}")
        return task

    def _check_labelling(self) -> None:
        """The flags that say which rows are clicks."""
        has_clicks = self.gives("target_clicks" if self.gives("target") else "source_clicks")
        if not (self.label or self.events or has_clicks):
            raise UserError(
                "--label is required, unless every row is an event (--events) or clicks are logged apart "
                "(--target_clicks)"
            )
        for name in ("positive", "impressions"):
            if self.gives(name) and not self.label:
                raise UserError(f"--{name} needs --label")
        if self.impressions and len(parse_names(self.label)) > 1:
            raise UserError("--impressions takes one --label")
        for name, others in _EXCLUSIVE.items():
            for other in others:
                if self.gives(name) and self._is_changed(other):
                    raise UserError(f"--{name} cannot go with --{other}")
        if self.gives("target_clicks") and not self.gives("target"):
            raise UserError("--target_clicks needs --target")
        if self.gives("source_clicks") and not self.source_specs:
            raise UserError("--source_clicks needs --source")

    def _is_changed(self, name: str) -> bool:
        value = getattr(self, name)
        return is_frame(value) or value != getattr(Logs, name)

    def _unnamed_label(self, columns: Sequence[Column]) -> str:
        """What the label is called where no column holds it."""
        name = "event" if self.events else "click"
        while any(fold_name(column.name) == name for column in columns):
            name = f"is_{name}"
        return name

    def wanted_names(self) -> list[str]:
        """Every column that may be read, under each name that it may have."""
        renamed = (name for names in self.renames().values() for name in names)
        others = (self.domain_column, self.source_column, self.impressions)
        return [name for name in (*self.task().names, *others, *renamed) if name]

    @property
    def source_specs(self) -> list[str]:
        """The files of each --source. Where --domain_column splits one log, those are the target's."""
        if isinstance(self.source, dict | tuple):
            return list(self.source.values() if isinstance(self.source, dict) else self.source)
        if is_frame(self.source) or self.source:
            return [self.source]
        return [self.target] if self.domain_column else []

    def renames(self) -> dict[str, list[str]]:
        """From a declared name, folded, to what sources call that column. One of several may keep the name."""
        renamed: dict[str, list[str]] = {}
        for pair in re.findall(r'(?:"[^"]*"|[^,"])+', self.source_names):
            sides = parse_names(pair.replace("=", ",", 1))
            if len(sides) != 2:
                raise UserError(f"cannot read --source_names={self.source_names}: expected target_name=source_name,...")
            renamed.setdefault(fold_name(sides[0]), []).append(sides[1])
        return {ours: [*theirs, ours] if len(self.source_specs) > 1 else theirs for ours, theirs in renamed.items()}


@dataclasses.dataclass(frozen=True)
class Preparation(_Checked):
    """From rows to records."""

    history_length: int = _option(10, "Clicks kept in a history derived from times. 0 derives none.", most=1000)
    list_length: int = _option(
        32,
        "Parts kept of tags (the first) and of sequences (the last). Texts keep twice as many words.",
        least=1,
        most=1000,
    )
    hash_buckets: int = _option(2**18, "Embedding rows of a hashed column.", least=2, most=2**30)
    expire_after: int = _option(0, "In warm starts, forget an id unseen in this many runs in a row. 0 never does.")
    kept_rows: int = _option(2_000_000, "The newest rows of each domain that a run keeps for the next warm start.")
    partition_rows: int = _option(
        4_000_000, "Logs of at least twice so many rows are split by user into partitions of about this size.", least=1
    )


@dataclasses.dataclass(frozen=True)
class Network(_Checked):
    """The tower."""

    backbone: str | Reference = _option(
        "deepfm", "mlp, deepfm, dcn, dlrm, or a class of your own: @Class or 'package.module:Class'.", component=True
    )
    embedding_size: int = _option(8, "The width of each id's vector.", least=1)
    units: tuple[int, ...] = _option((64, 32), "The backbone's hidden layers.")
    statistics: bool = _option(True, "Whether the tower reads out-of-fold target encodings.")
    folds: int = _option(
        8, "The folds of those encodings. With times there are twice as many spans.", least=2, most=100
    )
    match_size: int = _option(
        512, "The most numbers that a text or vector is reduced to for its match. 0 has no matches.", most=1024
    )
    crosses: int = _option(6, "The most pairs of columns that get target encodings, for each label.", most=100)
    factors: int = _option(128, "The most low-rank factors of each item, for collaborative filtering.", most=512)
    neighbours: int = _option(
        100, "The most neighbours of each item, likewise. Set both to 0 to turn it off.", most=1000
    )
    pieces: bool = _option(True, "Whether single words and tags, and fine bins of numbers, get target encodings.")
    indicators: bool = _option(True, "Whether the tower reads columns of few values as one-hot codes.")
    extra_statistics: str = _names("Statistics of your own, by their layers: 'package.module:Class,...'.")
    precision: str = _option(
        "float32", "Or mixed_bfloat16, for the backbone in training.", choices=("float32", "mixed_bfloat16")
    )


@dataclasses.dataclass(frozen=True)
class Optimizer(_Checked):
    """Adam for dense weights; Adagrad with a prior for embeddings."""

    dense_rate: float = _option(4e-3, "Adam's learning rate.")
    embedding_rate: float = _option(0.05, "Adagrad's learning rate.")
    bias_prior: float = _option(3.0, "L2 on each id's bias, against the loss summed over one epoch.", above=0)
    vector_prior: float = _option(40.0, "L2 on each id's vector, likewise.", above=0)
    domain_prior: float = _option(4.0, "How many times stronger both are on a shared id's per-domain parts.", above=0)
    redundant_prior: float = _option(
        30.0, "The same where a target encoding already says what an embedding could.", above=0
    )


@dataclasses.dataclass(frozen=True)
class Transfer(_Checked):
    """What is taken from the source, and how. A setting that is left at None follows `Settings.method`."""

    rows: str | Reference | None = _option(
        None,
        "How source rows are used: 'selected' (two towers), 'pooled', 'pretrained', 'none', or a class of your own.",
        component=True,
    )
    statistics: bool | None = _option(None, "Whether the tower reads the sources' target encodings.")
    control: bool | None = _option(None, "Also train on the target alone, and export that if it is clearly ahead.")
    credit: bool | None = _option(
        None, "Screen the source, and teach the selector, by per-row credit. Off, the paper's rule."
    )
    guard: bool | None = _option(None, "Let validation rows choose how much of the mixed tower a sync takes.")
    adaptive: bool | None = _option(
        None, "Keep embeddings, SAN and REN only in the forms that the training rows call for."
    )
    without: str = _names("Sources to leave out, by name: a,b.")
    significance: float = _option(0.02, "The chance that screening distrusts part of a sound source.", most=1)
    san_units: int = _option(8, "Hidden units of each token's Semantic Align Network. 0 leaves it out.")
    alpha: float = _option(0.1, "α, the weight of the towers' reward in the selector's advantage.")
    beta: float = _option(0.01, "β, the weight of the Representation Enhancement Network's loss.")
    gamma: float = _option(0.8, "γ, the discount of later rewards.", most=1)
    selector_rate: float = _option(1e-3, "The selector's learning rate.")
    probe_rows: int = _option(4096, "The most rows that a selector update or the guard reads.", least=16)
    # The values that a method filled in, so that `dataclasses.replace(settings, method=...)` can fill them anew.
    _filled: tuple = dataclasses.field(default=(), compare=False, repr=False)

    def for_method(self, method: str) -> "Transfer":
        """Returns a copy in which the method's preset fills every setting that the user has not set."""
        preset = METHODS.get(method, METHODS["cctl"])
        current = {name: getattr(self, name) for name in preset}
        filled = {
            name: preset[name] for name, value in current.items() if value is None or (name, value) in self._filled
        }
        if method not in METHODS and "rows" in filled:
            raise UserError(f"Settings.method cannot be {method!r}; {nearest(method, METHODS)}")
        return dataclasses.replace(self, **filled, _filled=tuple(filled.items()))


@dataclasses.dataclass(frozen=True)
class Schedule(_Checked):
    """How long and in what steps to train. A 0 follows from the data's size."""

    target_batch: int = _option(0, "Target rows in a step, over all replicas.")
    source_batch: int = _option(0, "Source rows in a step, likewise.")
    sync_every: int = _option(0, "k, the steps from one sync and selector update to the next.")
    passes: int = _option(0, "The most epochs over the target.")
    evaluations: int = _option(4, "Evaluations in each epoch.", least=1)
    patience: int = _option(
        10, "Stop after this many evaluations with no new best, or twice as many with embedded ids. 0 never does."
    )
    checkpoint_seconds: float = _option(120.0, "The time between checkpoints, besides those of a new best.")
    window_rows: int = _option(0, "The rows that one task counts, in whole partitions. 0 means partition_rows.")
    xla: bool = _option(False, "Compile the step with XLA. A TPU always does.")


@dataclasses.dataclass(frozen=True)
class Serving(_Checked):
    """The export."""

    histories: bool = _option(True, "Whether users' latest histories go into the export.")


@dataclasses.dataclass(frozen=True)
class Settings(_Checked):
    """How to train."""

    method: str = "cctl"
    seed: int = _option(0, "On CPUs, one seed gives one result.", most=2**30)
    preparation: Preparation = dataclasses.field(default_factory=Preparation)
    network: Network = dataclasses.field(default_factory=Network)
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    transfer: Transfer = dataclasses.field(default_factory=Transfer)
    schedule: Schedule = dataclasses.field(default_factory=Schedule)
    serving: Serving = dataclasses.field(default_factory=Serving)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "transfer", self.transfer.for_method(self.method))

    @property
    def source_statistics(self) -> bool:
        return bool(self.network.statistics and self.transfer.statistics)

    @property
    def uses_source(self) -> bool:
        return self.transfer.rows != "none" or self.source_statistics

    def target_only(self) -> "Settings":
        """The control: the same tower, with nothing from the source."""
        transfer = dataclasses.replace(self.transfer, rows="none", statistics=False, control=False)
        return dataclasses.replace(self, method="target_only", transfer=transfer)


def to_dict(section: Any) -> dict[str, Any]:
    """Any of the classes above as nested plain values."""
    return dataclasses.asdict(section, dict_factory=lambda items: {k: v for k, v in items if not k.startswith("_")})


def from_dict(cls: Any, values: dict[str, Any]) -> Any:
    """The inverse of `to_dict`."""
    nested = {field.name: field.type for field in dataclasses.fields(cls) if dataclasses.is_dataclass(field.type)}
    return cls(**{key: from_dict(nested[key], value) if key in nested else value for key, value in values.items()})


def bindings(section: Any) -> dict[str, Any]:
    """Every value in `Logs` or `Settings`, under its gin name."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(section):
        if not field.repr:  # A private field
            continue
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(field.type):
            values |= bindings(value)
        else:
            values[f"{type(section).__name__}.{field.name}"] = value
    return values


def with_bindings(section: Any, values: Mapping[str, Any]) -> Any:
    """A copy of `Logs` or `Settings` with some values, which are given under their gin names, changed."""
    changes = {}
    for field in dataclasses.fields(section):
        name = f"{type(section).__name__}.{field.name}"
        if dataclasses.is_dataclass(field.type):
            changes[field.name] = with_bindings(getattr(section, field.name), values)
        elif name in values:
            changes[field.name] = values[name]
    return dataclasses.replace(section, **changes)
