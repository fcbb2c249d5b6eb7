"""Exporting a run's model, checking it, and publishing it under a base path."""

import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cctl_tf import files
from cctl_tf.data import records
from cctl_tf.data.encoding import PADDING, raw_tensors
from cctl_tf.data.manifest import Manifest
from cctl_tf.evaluation import intervals, metrics
from cctl_tf.evaluation.calibration import Calibration
from cctl_tf.runs.folder import Run, models
from cctl_tf.schema import TARGET
from cctl_tf.serving import signatures
from cctl_tf.serving.models import Trained
from cctl_tf.serving.scoring import DESCRIPTION, Description, Export, live_version
from cctl_tf.settings import Serving
from cctl_tf.training.loop import outcomes

_TOLERANCE = {"float32": 1e-4, "mixed_bfloat16": 5e-2}
_CLEARLY_WORSE_AUC = 0.002  # Behind by more than this, with the whole interval below zero.
_CLEARLY_WORSE_LOSS = 1.25
_INVERTED = 0.05  # How far below guessing the live model's whole interval lies if today's labels are suspect.


def export(
    model: files.PathLike,
    export_dir: files.PathLike | None = None,
    serving: Serving | None = None,
    *,
    force: bool = False,
) -> dict[str, Any]:
    """Exports a finished run once more, as the next version in its own folder or under `export_dir`.

    Args:
        export_dir: A base path to publish under, unless the check against the version that is live there fails.
        serving: In place of the run's own settings for the export.
        force: Publish without that check.

    Returns:
        The "export" folder and, with `export_dir`, the "published" folder (None if held back) and a "note".
    """
    run = Run(model)
    found, serving = run.metrics(), serving or run.settings().serving
    write = functools.partial(_write, run, found, serving)
    with files.locked(run.folder):
        if export_dir is None:
            return {"export": _add_version(run.path("export"), write)}
        with files.locked(base := os.fspath(export_dir)):
            outcome = _publish(run, found, serving, base, write, force)
        return {"export": outcome["published"] or live_version(run.path("export"))} | outcome


def export_run(run: Run, found: Mapping[str, Any], export_dir: files.PathLike | None) -> dict[str, Any]:
    """The end of `train`. A version that this run wrote before it was interrupted is kept rather than doubled."""
    serving, own = run.settings().serving, run.path("export")
    folder = live_version(own) or _add_version(own, functools.partial(_write, run, found, serving))
    if export_dir is None:
        return {"export": folder}
    with files.locked(base := os.fspath(export_dir)):
        if (live := live_version(base)) and _made_by(live) == run.digest():
            return {"export": folder, "published": live, "note": ""}
        return {"export": folder} | _publish(run, found, serving, base, functools.partial(files.copy_folder, folder))


def _made_by(export: str) -> str | None:
    return Description.read(export).run if files.gfile.exists(os.path.join(export, DESCRIPTION)) else None


def _publish(
    run: Run, found: Mapping[str, Any], serving: Serving, base: str, write: Callable[[str], None], force: bool = False
) -> dict[str, Any]:
    held_back, note = False, ""
    if (live := live_version(base)) and not force and (maker := _made_by(live)) != run.digest():
        note = f"{live} is not an export of cctl-tf, so it was not compared."
        if maker:
            held_back, note = _against_live(run, found, serving, live)
    return {"published": None if held_back else _add_version(base, write), "note": note}


def _add_version(base: str, write: Callable[[str], None]) -> str:
    taken = (int(name) for name in files.entries(base) if name.isdecimal())
    with files.replacing(folder := os.path.join(base, str(max(taken, default=0) + 1))) as partial:
        write(partial)
    return folder


def _write(run: Run, found: Mapping[str, Any], serving: Serving, folder: str) -> None:
    name, refit = found["exported"], bool(found["refit"])
    data, checkpoints, settings = run.data(refit), run.checkpoints(name, refit), models(run.settings())[name]
    calibration = Calibration(**(found["refit"] or found["models"][name])["calibration"])
    trained, manifest, progress = Trained(data, settings, checkpoints), data.manifest, checkpoints.progress()
    assert progress
    signatures.save(trained, calibration, serving.histories, folder)
    columns = [{key: getattr(f, key) for key in ("name", "kind", "token", "width")} for f in manifest.inputs(TARGET)]
    kept = ("label", "label_threshold", "weight", "list_separator", "negative_rate", "domain_column", "target_values")
    logs = {key: manifest.origin["logs"][key] for key in kept}
    description = Description(columns, manifest.ids[TARGET], logs, run.digest())
    files.write_json(os.path.join(folder, DESCRIPTION), dataclasses.asdict(description))

    rows = records.take(data.steering_rows(), np.arange(len(progress.witness)))
    logits = np.array(progress.witness) if serving.histories else trained(_as_served(rows, manifest, serving))
    del trained
    gc.collect()
    served = Export(folder)(raw_tensors(data.raw_rows("valid", rows["row"]), description.fields))
    if not (gap := np.abs(served - calibration(logits)).max()) <= _TOLERANCE[settings.network.precision]:
        raise RuntimeError(f"the export's scores differ from the trainer's by {gap:.2g}, so it was not published")


def _as_served(rows: records.Batch, manifest: Manifest, serving: Serving) -> records.Batch:
    """Blanks the histories of encoded rows, if the export goes without them."""
    for field in manifest.fields[TARGET]:
        if field.derived and not serving.histories:
            rows["ids"][:, manifest.cells(TARGET, field.name)] = PADDING
    return rows


def _against_live(run: Run, found: Mapping[str, Any], serving: Serving, live: str) -> tuple[bool, str]:
    """Whether to hold the run's model back, by its validation rows and before any refit, and a sentence on it."""
    data, name, theirs = run.data(), found["exported"], Export(live)
    ours, needed = (
        {(field.name, field.kind, field.is_number and field.width) for field in fields}
        for fields in (data.manifest.inputs(TARGET), theirs.description.fields)
    )
    if not needed <= ours:
        return False, f"{live} takes other columns, so it was not compared."
    rows = _as_served(data.steering_rows(), data.manifest, serving)
    trained = Trained(data, models(run.settings())[name], run.checkpoints(name))
    new = Calibration(**found["models"][name]["calibration"])(trained(rows))
    old = theirs(raw_tensors(data.raw_rows("valid", rows["row"]), theirs.description.fields))
    held = outcomes(rows).undo_sampling(data.manifest.origin["logs"]["negative_rate"])
    gap, losses = intervals.difference(held, [new], [old]), [metrics.log_loss(held, score) for score in (new, old)]
    assert gap
    worse = (gap.high < 0 and gap.value < -_CLEARLY_WORSE_AUC) or losses[0] > _CLEARLY_WORSE_LOSS * losses[1]
    guessing = intervals.difference(held, [old], [np.zeros_like(old)])
    if guessing and guessing.high < -_INVERTED:
        return (
            True,
            f"{live} has an AUC of {0.5 + guessing.value:.4f} on the validation rows: are their labels inverted?",
        )
    return worse, "It is clearly worse. " * worse + (
        f"Against {live} on this run's validation rows: AUC {gap.value:+.4f} ({gap.low:+.4f} to {gap.high:+.4f}), "
        f"log loss {losses[0]:.4f} against {losses[1]:.4f}."
    )
