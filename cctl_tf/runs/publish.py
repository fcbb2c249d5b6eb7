"""Exporting a run's model, and publishing it under a base path."""

import dataclasses
import functools
import gc
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf import files
from cctl_tf.data import records
from cctl_tf.data.encoding import PADDING, raw_tensors
from cctl_tf.data.manifest import Manifest
from cctl_tf.errors import UserError
from cctl_tf.evaluation.calibration import Calibration
from cctl_tf.runs import gate
from cctl_tf.runs.folder import Run, models
from cctl_tf.schema import DOMAINS, TARGET
from cctl_tf.serving import signatures
from cctl_tf.serving.models import Trained
from cctl_tf.serving.scoring import DESCRIPTION, Description, Export, live_version
from cctl_tf.settings import Serving
from cctl_tf.training.loop import outcomes

# The export must match the checkpoint closely when both run on the CPU in float32. Training may have multiplied in
# TF32 or bfloat16, so its own scores are matched loosely.
_TOLERANCE = 1e-4
_TRAINING_TOLERANCE = 5e-2
_CHECKED_ROWS = 200_000


def export(
    model: files.PathLike,
    export_dir: files.PathLike | None = None,
    serving: Serving | None = None,
    *,
    force: bool = False,
) -> dict[str, Any]:
    """Exports a finished run once more, as the next version in its own folder or under `export_dir`.

    Args:
        model: A run folder; or, to roll back, a published version's folder.
        export_dir: A base path to publish under, unless the check against the version that is live there fails.
        serving: In place of the run's own settings for the export.
        force: Publish without that check.

    Returns:
        The "export" folder and, with `export_dir`, the "published" folder (None if held back) and a "note".
    """
    if _made_by(os.fspath(model)):
        return _roll_back(os.fspath(model), export_dir, serving, force)
    run = Run(model)
    found, serving = run.metrics(), serving or run.settings().serving
    write = functools.partial(_write, run, found, serving)
    with files.locked(run.folder):
        if export_dir is None:
            return {"export": _add_version(run.path("export"), write)}
        with files.locked(base := os.fspath(export_dir)), tempfile.TemporaryDirectory(prefix="cctl-tf-") as scratch:
            write(folder := os.path.join(scratch, "export"))
            outcome = _publish(run, found, serving, folder, base, force)
        if outcome["published"] and found.get("spoiled"):  # The user has vouched for it.
            files.write_json(run.path("metrics.json"), found | outcome)
        return {"export": outcome["published"] or live_version(run.path("export"))} | outcome


def _roll_back(version: str, export_dir: files.PathLike | None, serving: Serving | None, force: bool) -> dict[str, Any]:
    if export_dir is None or serving:
        raise UserError(f"{version} is an export: it can only be published again as it is, under --export_dir")
    base, own_base = os.fspath(export_dir), os.path.dirname(version.rstrip("/"))
    Export(version)  # Says so if it is damaged.
    with files.locked(base):
        if live_version(base) and not force and os.path.realpath(base) != os.path.realpath(own_base):
            note = f"{version} comes with no held-out rows, so it cannot be compared."
            return {"export": version, "published": None, "note": note}
        published = _add_version(base, functools.partial(files.copy_folder, version))
    return {"export": published, "published": published, "note": f"It is a copy of {version}."}


def export_run(run: Run, found: Mapping[str, Any], export_dir: files.PathLike | None) -> dict[str, Any]:
    """The end of `train`. A version that this run wrote before it was interrupted is kept rather than doubled."""
    serving, own = run.settings().serving, run.path("export")
    folder = live_version(own) or _add_version(own, functools.partial(_write, run, found, serving))
    if export_dir is None:
        return {"export": folder}
    with files.locked(base := os.fspath(export_dir)):
        if (live := live_version(base)) and _made_by(live) == run.digest():
            return {"export": folder, "published": live, "note": "", "spoiled": False}
        return {"export": folder} | _publish(run, found, serving, folder, base)


def _made_by(export: str) -> str | None:
    return Description.read(export).run if files.gfile.exists(os.path.join(export, DESCRIPTION)) else None


def _publish(
    run: Run, found: Mapping[str, Any], serving: Serving, export: str, base: str, force: bool = False
) -> dict[str, Any]:
    decision = gate.Decision(False, "")
    if (live := live_version(base)) and not force and (maker := _made_by(live)) != run.digest():
        decision = gate.Decision(True, f"{live} is not an export of cctl-tf, so it cannot be compared.")
        if maker:
            decision = _against_live(run, found, serving, export, live)
    published = None if decision.held_back else _add_version(base, functools.partial(files.copy_folder, export))
    return {"published": published, "note": decision.note, "spoiled": decision.spoiled}


def _add_version(base: str, write: Callable[[str], None]) -> str:
    taken = (int(name) for name in files.entries(base) if name.isdecimal())
    with files.replacing(folder := os.path.join(base, str(max(taken, default=0) + 1))) as partial:
        write(partial)
    return folder


def _write(run: Run, found: Mapping[str, Any], serving: Serving, folder: str) -> None:
    name, refit = found["exported"], bool(found["refit"])
    data, checkpoints, settings = run.data(refit), run.checkpoints(name, refit), models(run.settings())[name]
    calibration = Calibration(**(found["refit"] or found["models"][name])["calibration"])
    manifest, progress = data.manifest, checkpoints.progress()
    assert progress
    columns = [{key: getattr(f, key) for key in ("name", "kind", "token", "width")} for f in manifest.inputs(TARGET)]
    kept = ("label", "label_threshold", "weight", "list_separator", "negative_rate", "domain_column", "target_values")
    logs = {key: manifest.origin["logs"][key] for key in (*kept, "time")}
    training = run.data().manifest.splits[TARGET]
    counts = [training.rows * training.rate, training.rows * (1 - training.rate)]
    description = Description(
        columns, manifest.ids[TARGET], logs, run.digest(), found["valid_auc"], counts, manifest.trained_on
    )

    rows = records.take(data.steering_rows(), np.arange(len(progress.witness)))
    with tf.device("CPU"):
        trained = Trained(data, settings, checkpoints)
        signatures.save(trained, calibration, serving.histories, folder)
        files.write_json(os.path.join(folder, DESCRIPTION), dataclasses.asdict(description))
        drift = np.abs(calibration(trained(rows)) - calibration(np.array(progress.witness))).max()
        expected = calibration(trained(_as_served(rows, manifest, serving)))
        del trained
        gc.collect()
        gap = np.abs(
            Export(folder)(raw_tensors(data.raw_rows("valid", rows["row"]), description.fields)) - expected
        ).max()
    if not (gap <= _TOLERANCE and drift <= _TRAINING_TOLERANCE):
        raise UserError(f"the export's scores differ from the trainer's by {max(gap, drift):.2g}, so it was not kept")


def _as_served(rows: records.Batch, manifest: Manifest, serving: Serving) -> records.Batch:
    """Blanks the histories of encoded rows, if the export goes without them."""
    for field in manifest.fields[TARGET]:
        if field.derived and not serving.histories:
            rows["ids"][:, manifest.cells(TARGET, field.name)] = PADDING
    return rows


def _against_live(run: Run, found: Mapping[str, Any], serving: Serving, export: str, live: str) -> gate.Decision:
    """A refit has seen the held-out rows, which flatters it. So the model from before the refit must pass as well."""
    data, name, theirs = run.data(), found["exported"], Export(live)
    ours, needed = (
        {(field.name, field.kind, field.is_number and field.width) for field in fields}
        for fields in (data.manifest.inputs(TARGET), theirs.description.fields)
    )
    if lacking := sorted(needed - ours):
        return gate.Decision(True, f"{live} reads {lacking[0][0]!r} as this run does not, so it cannot be compared.")
    if theirs.description.logs["label"] != (label := data.manifest.origin["logs"]["label"]):
        return gate.Decision(True, f"{live} does not predict {label!r}, so it cannot be compared.")
    rows = {split: data.sample(split, _CHECKED_ROWS) for split in data.manifest.splits if split not in DOMAINS}
    raw = {split: raw_tensors(data.raw_rows(split, rows[split]["row"]), data.manifest.inputs(TARGET)) for split in rows}
    held = {split: outcomes(rows[split]).undo_sampling(data.manifest.origin["logs"]["negative_rate"]) for split in rows}
    candidates = {"the export": Export(export)(raw["valid"])}
    if found["refit"]:
        trained = Trained(data, models(run.settings())[name], run.checkpoints(name))
        logits = trained(_as_served(rows["valid"], data.manifest, serving))
        candidates["the model before its refit"] = Calibration(**found["models"][name]["calibration"])(logits)
    scores = {split: theirs(raw[split]) for split in rows}
    return gate.decide(live, theirs.description.valid_auc, held, scores, candidates)
