"""Several methods and seeds on the same prepared data."""

import csv
import dataclasses
import gc
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cctl_tf import files
from cctl_tf.dataset.prepare import prepare
from cctl_tf.errors import Say, UserError
from cctl_tf.evaluation import intervals, metrics
from cctl_tf.io import frames
from cctl_tf.report import words
from cctl_tf.runs import assessment
from cctl_tf.runs.folder import Run
from cctl_tf.runs.held_out import HeldOut, Scored
from cctl_tf.runs.train import check_settings, check_source, finish, take_data
from cctl_tf.settings import Logs, Settings
from cctl_tf.training.fit import fit
from cctl_tf.training.job import Job
from cctl_tf.training.strategies import Devices

BASELINE = "target_only"


def compare(
    logs: Logs | files.PathLike,
    output_dir: files.PathLike,
    methods: Mapping[str, Settings],
    seeds: Sequence[int] = (0, 1, 2),
    *,
    say: Say | None = None,
) -> list[dict[str, Any]]:
    """Trains each method with each seed, and writes comparison.csv and report.html. It resumes like `train`.

    Args:
        methods: Settings by name. "target_only" is the baseline, and is added from the first if it is missing.
            A method with a control falls back on the baseline of its seed just as `train` would.

    Returns:
        A row for each method: its mean AUC, and its gain over the baseline with a 95% interval.
    """
    if not methods or not seeds:
        raise UserError("compare needs at least one method and one seed")
    run, (lead, first), tell = Run(output_dir), next(iter(methods.items())), say or (lambda _: None)
    methods, seeds = dict(methods) | {BASELINE: methods.get(BASELINE, first.target_only())}, list(dict.fromkeys(seeds))
    for settings in methods.values():
        check_settings(settings)
    with files.locked(run.folder), frames.as_files(logs=logs) as (logs,):
        flags = {"command": "compare", "--methods": list(methods), "--seeds": seeds}
        run.claim(flags, {f"{name}: ": settings for name, settings in methods.items()})
        take_data(run, logs, first)
        if run.finished:
            table = list(files.read_json(run.path("metrics.json"))["comparison"])
            tell(f"{run.folder} is already finished; nothing was changed.\n\n{words.comparison(table)}")
            return table
        devices = Devices("single")
        words.tell_data(run.data().manifest.summary, tell)
        held_out = HeldOut(run.data())
        prepared = {first.preparation: held_out}
        for name, settings in methods.items():
            check_source(run.data().manifest.origin.flags, settings)
            if settings.preparation not in prepared:
                if not isinstance(logs, Logs):
                    raise UserError(f"{name} has other Preparation settings than {logs}; give the logs in its place")
                data = prepare(logs, run.path(f"data-{len(prepared)}"), settings.preparation)
                prepared[settings.preparation] = HeldOut(data)
        scored: dict[str, list[Scored]] = {name: [] for name in methods}
        for seed in seeds:
            for name, settings in methods.items():
                own, label, rows = (
                    dataclasses.replace(settings, seed=seed),
                    f"{name}-{seed}",
                    prepared[settings.preparation],
                )
                fit(Job(rows.data, own, run.checkpoints(label), run.path("tensorboard", label)), devices, bool(say))
                scored[name].append(Scored.of(rows, own, run.checkpoints(label)))
                gc.collect()

        table = [_row(name, held_out, scored[name], scored[BASELINE]) for name in methods]
        writer = csv.DictWriter(text := io.StringIO(), list(table[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(table)
        files.write_text(run.path("comparison.csv"), text.getvalue())
        results = assessment.assess(held_out, scored[lead][0], scored[BASELINE][0] if lead != BASELINE else None)
        finish(run, dataclasses.replace(results, comparison=table), first)
        tell(f"{words.comparison(table)}\n\nReport: {run.path('report.html')}")
        return table


def _row(name: str, held_out: HeldOut, trained: list[Scored], baselines: list[Scored]) -> dict[str, Any]:
    split = held_out.verdict_split
    chosen = [
        model
        if not model.settings.transfer.control
        or assessment.is_ahead(assessment.gain(held_out, "valid", model, baseline))
        else baseline
        for model, baseline in zip(trained, baselines, strict=True)
    ]
    outcomes, scores = held_out.outcomes(split), [model.scores[split][:, 0] for model in chosen]
    measured = [metrics.measure(outcomes, score) for score in scores]
    gain = intervals.difference(outcomes, scores, [baseline.scores[split][:, 0] for baseline in baselines])
    assert gain
    aucs, losses = (np.array([found[key] for found in measured]) for key in ("auc", "log_loss"))
    return {
        "method": name,
        "rows": split,
        "seeds": len(chosen),
        "valid_auc": float(
            np.mean([metrics.auc(held_out.outcomes("valid"), m.scores["valid"][:, 0]) or 0.5 for m in chosen])
        ),
        "auc": float(aucs.mean()),
        "auc_sd": float(aucs.std(ddof=1)) if len(aucs) > 1 else 0.0,
        "log_loss": float(losses.mean()),
        "gain": gain.value,
        "gain_low": gain.low,
        "gain_high": gain.high,
    }
