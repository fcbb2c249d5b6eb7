"""A run folder, and whether a command may work in it."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any, Final

from cctl_tf import files
from cctl_tf.dataset import origin
from cctl_tf.dataset.prepared import MANIFEST, Prepared
from cctl_tf.errors import UserError
from cctl_tf.migrations import runs as migrations
from cctl_tf.references import Reference
from cctl_tf.report.results import RunResults
from cctl_tf.settings import METHODS, Settings, bindings, from_dict, to_dict, with_bindings
from cctl_tf.storage.checkpoints import Checkpoints

FORMAT: Final = 3
MODEL: Final = "model"
CONTROL: Final = "control"
EXPORT: Final = "export"  # Among a run's figures, those of the control together with the model's scores of new ids
_MAY_CHANGE = ("Schedule.checkpoint_seconds",)  # These do not affect the model, so a resumed run may change them.

# The names of the files and folders that a run writes
_RUN_ENTRY = re.compile(
    r"(run|metrics)\.json|report\.html|(config|best)\.gin|trials\.jsonl|comparison\.csv|test-scores\.parquet"
    r"|data(-\d+)?|refit-data|checkpoints|export|tensorboard|updates"
)


def check_not_stored(output: str) -> None:
    """Refuses a path that is one of a run's own, or that lies in prepared data or in an export."""
    path = output if files.is_remote(output) else os.path.realpath(output)
    while (folder := os.path.dirname(path)) != path and not folder.endswith(":"):
        marks = ["saved_model.pb", "valid-00000.tfrecord"]  # Files that show an export, and prepared data
        if _RUN_ENTRY.fullmatch(os.path.basename(path)):
            marks.append("run.json")
        if any(files.gfile.exists(os.path.join(folder, mark)) for mark in marks):
            raise UserError(f"{output} belongs to what cctl-tf stores in {folder}; choose another --output")
        path = folder


def models(settings: Settings) -> dict[str, Settings]:
    """The models that a run trains."""
    control = settings.transfer.control and settings.uses_source
    return {MODEL: settings} | ({CONTROL: settings.target_only()} if control else {})


def identity(settings: Settings, prefix: str = "") -> dict[str, Any]:
    """The settings that must be the same for a run to be resumed, by their gin names."""
    return {prefix + name: value for name, value in bindings(settings).items() if name not in _MAY_CHANGE}


@dataclasses.dataclass(frozen=True)
class Stage:
    """Where a run's data and models are: as trained, after the refit, or after an update.

    Attributes:
        prefix, suffix: What goes before and after a model's name, in the path of its checkpoints.
        refitted: Whether it comes after training.
        update: The number of the update; 0 for none.
    """

    data_folder: str
    prefix: str
    suffix: str = ""
    refitted: bool = False
    update: int = 0

    @functools.cached_property
    def data(self) -> Prepared:
        return Prepared(self.data_folder)

    def checkpoints(self, name: str) -> Checkpoints:
        return Checkpoints(f"{self.prefix}{name}{self.suffix}")


class Run:
    """The folder of a `train` or `compare` command. It is finished once it has metrics.json."""

    def __init__(self, folder: files.PathLike) -> None:
        self.folder = os.fspath(folder)

    def path(self, *names: str) -> str:
        return os.path.join(self.folder, *names)

    @property
    def finished(self) -> bool:
        return bool(files.gfile.exists(self.path("metrics.json")))

    def record(self) -> dict[str, Any]:
        return dict(files.read_json(self.path("run.json"), FORMAT))

    def metrics(self) -> dict[str, Any]:
        """Reads metrics.json. Unless this is a finished `train` run, it raises an error that says why not."""
        if not files.gfile.exists(self.path("run.json")):
            why = "it has no run.json" if files.gfile.exists(self.folder) else "it does not exist"
            raise UserError(f"{self.folder} is not a run folder: {why}")
        if self.record()["identity"]["command"] != "train":
            raise UserError(f"{self.folder} holds a comparison or a search, which exports no model; run train")
        if not self.finished:
            raise UserError(f"{self.folder} is unfinished; run its train command again to resume it")
        return dict(files.read_json(self.path("metrics.json")))

    def results(self) -> RunResults:
        return RunResults.from_dict(migrations.upgrade_metrics(self.metrics()))

    def write_results(self, results: RunResults) -> None:
        files.write_json(self.path("metrics.json"), results.to_dict())

    def settings(self, given: Settings | None = None) -> Settings:
        """Returns the settings that the run started with. Those that may change on resuming come from `given`."""
        stored = from_dict(Settings, self.record()["settings"])
        return with_bindings(stored, {name: bindings(given)[name] for name in _MAY_CHANGE}) if given else stored

    def digest(self) -> str:
        both = self.record()["identity"], self.data().manifest.origin.identity
        return hashlib.sha256(json.dumps(both).encode()).hexdigest()[:16]

    def stage(self, refit: bool = False) -> Stage:
        prefix = self.path("checkpoints", "")
        return Stage(self.path("refit-data"), prefix, "-refit", True) if refit else Stage(self.path("data"), prefix)

    def data(self, refit: bool = False) -> Prepared:
        return self.stage(refit).data

    def checkpoints(self, name: str, refit: bool = False) -> Checkpoints:
        return self.stage(refit).checkpoints(name)

    @property
    def goes_on_from_refit(self) -> bool:
        """Whether its refit learns every held-out row, and a warm start goes on from that.

        Otherwise a warm start goes on from before the refit, and trains on the held-out rows. Users' latest events must
        be in their histories, and a new surface has no use for held-out source rows.
        """
        manifest = self.data().manifest
        return bool(self.record()["identity"].get("--refit")) or manifest.has_events or not manifest.has_target

    def claim(self, flags: Mapping[str, Any], entries: Mapping[str, Settings], warm_start: "Run | None" = None) -> None:
        """Starts a run, or checks that the one in this folder is the same. A run that has no data yet is replaced.

        Args:
            entries: The settings of each model, by a prefix for their names. The first are the run's.
        """
        wanted = dict(flags)
        for prefix, settings in entries.items():
            wanted |= identity(settings, prefix)
        contents = files.entries(self.folder)
        if contents and "run.json" not in contents:
            raise UserError(f"{self.folder} is neither empty nor a run folder. Choose another --output_dir")
        has_data = files.gfile.exists(self.path("data", MANIFEST))
        if not (has_data or set(contents) - {"run.json", "data"}):
            self._write_record(wanted, next(iter(entries.values())), warm_start)
            return
        if "data" not in contents:
            raise UserError(f"{self.folder} holds a run whose data folder is gone. Choose another --output_dir")
        self._check_same_run(wanted, entries)

    def _write_record(self, run_identity: dict[str, Any], settings: Settings, warm_start: "Run | None") -> None:
        record = {"format": FORMAT, "identity": run_identity, "settings": to_dict(settings)}
        if warm_start:
            before = warm_start.folder
            record["warm_start"] = before if files.is_remote(before) else os.path.abspath(before)
        files.write_json(self.path("run.json"), record)

    def _check_same_run(self, wanted: dict[str, Any], entries: Mapping[str, Settings]) -> None:
        """Raises an error if the stored identity is not the wanted one, allowing for what older formats lack."""
        defaults: dict[str, Any] = {}
        for prefix, settings in entries.items():
            defaults |= identity(Settings(settings.method if settings.method in METHODS else "cctl"), prefix)
        wanted = migrations.comparable_identity(self.record(), wanted, defaults)
        if changed := origin.difference(self.record()["identity"], wanted):
            raise UserError(f"{self.folder} holds another run: {changed}. Choose another --output_dir")

    def adopt(self, data: Prepared, settings: Settings) -> Prepared:
        """Takes in data that `prepare` wrote elsewhere: by hard links where that works, else by copying."""
        if changed := origin.difference(data.manifest.origin.identity, bindings(settings.preparation)):
            raise UserError(f"{data.folder} was prepared with other settings: {changed}")
        if not files.gfile.exists(self.path("data", MANIFEST)):
            with files.replacing(self.path("data")) as partial:
                files.copy_folder(data.folder, partial, link=True)
        if changed := origin.difference(self.data().manifest.origin.identity, data.manifest.origin.identity):
            raise UserError(f"{self.folder} holds a run on other data: {changed}. Choose another --output_dir")
        return self.data()

    def write_config(self, settings: Settings, name: str = "config.gin") -> None:
        """Every value in force, so that `train --gin_file=config.gin` repeats the run."""
        values = bindings(self.data().manifest.origin.flags) | bindings(settings)
        lines = [line for value in values.values() if isinstance(value, Reference) for line in value.gin_lines()]
        lines += [f"{key} = {value!r}" for key, value in values.items()]
        files.write_text(self.path(name), "\n".join(lines) + "\n")
