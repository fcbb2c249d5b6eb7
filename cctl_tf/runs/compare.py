"""Several methods and seeds on the same rows."""

import dataclasses
import gc
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset.prepare import prepare
from cctl_tf.errors import Note, Say, UserError, silent
from cctl_tf.evaluation import intervals, metrics
from cctl_tf.io import frames, sql, writers
from cctl_tf.report import words
from cctl_tf.runs import assessment, choice, diagnostics
from cctl_tf.runs.folder import Run
from cctl_tf.runs.held_out import HeldOut, Scored
from cctl_tf.runs.train import check_settings, check_source, finish, take_data
from cctl_tf.settings import Logs, Preparation, Settings, with_bindings
from cctl_tf.spec import quote_name
from cctl_tf.training.fit import fit
from cctl_tf.training.job import Job
from cctl_tf.training.strategies import Devices

CONTROL = "target_only"


@checked
def compare(
    logs: Logs | files.PathLike,
    output_dir: files.PathLike,
    methods: Mapping[str, Settings],
    seeds: Sequence[int] = (0, 1, 2),
    *,
    leave_one_out: bool = False,
    say: Say | None = None,
) -> list[dict[str, Any]]:
    """Trains each method with each seed, and writes comparison.csv and report.html. It resumes like `train`.

    Args:
        methods: Settings by name. "target_only" is the control, and is added from the first if it is missing.
            A method with `Transfer.control` falls back on the control of its seed just as `train` would.
        leave_one_out: Also train the first method without each source in turn.

    Returns:
        A row for each method: its mean AUC, and its gain over the control with a 95% interval. A row without a
        source also has what that source is `worth` to the first method, with its interval.
    """
    if not methods or not seeds:
        raise UserError("compare needs at least one method and one seed")
    run = Run(output_dir)
    tell = say or silent
    first_name, first = next(iter(methods.items()))
    methods = dict(methods) | {CONTROL: methods.get(CONTROL, first.target_only())}
    seeds = list(dict.fromkeys(seeds))
    for settings in methods.values():
        check_settings(settings)
    with files.locked(run.folder), frames.scratch() as scratch:
        logs = scratch.logs(logs) if isinstance(logs, Logs) else logs
        flags = {"command": "compare", "--methods": list(methods), "--seeds": seeds, "--leave_one_out": leave_one_out}
        run.claim(flags, {f"{name}: ": settings for name, settings in methods.items()})
        take_data(run, logs, first)
        if run.finished:
            table = list(files.read_json(run.path("metrics.json"))["comparison"])
            tell(f"{run.folder} is already finished; nothing was changed.\n\n{words.comparison(table)}")
            return table
        manifest = run.data().manifest
        words.tell_data(manifest.summary, tell)
        for caveat in words.comparing_caveats(manifest.has_events, manifest.has_target):
            tell(Note(caveat))
        ablations = _without_each_source(run, first) if leave_one_out else {}
        prepared = _prepare_each(run, logs, methods)
        scored = {
            name: [_train(run, name, settings, seed, prepared[settings.preparation], bool(say)) for seed in seeds]
            for name, settings in (methods | ablations).items()
        }
        held_out = prepared[first.preparation]
        table = _table(held_out, scored, first_name, ablations)
        with sql.Database() as db:
            writers.write(db, iter(pa.Table.from_pylist(table).to_batches()), run.path("comparison.csv"), [])
        # The rest of the report describes the first method with the first seed.
        model = scored[first_name][0]
        control = scored[CONTROL][0] if first_name != CONTROL else None
        results = assessment.assess(held_out, model, control, choice.choose(held_out, model, control))
        diagnosed = diagnostics.measure(held_out, model, {}, results.exported)
        finish(run, dataclasses.replace(results, comparison=table, **diagnosed), first)
        tell(f"{words.comparison(table)}\n\nReport: {run.path('report.html')}")
        return table


def _table(
    held_out: HeldOut, scored: dict[str, list[Scored]], first_name: str, ablations: Mapping[str, Settings]
) -> list[dict[str, Any]]:
    """A row for each method. A source's worth is the AUC that the first method loses without it."""
    exports = {name: _fall_back(held_out, by_seed, scored[CONTROL]) for name, by_seed in scored.items()}
    table = [_row(name, held_out, by_seed, exports[CONTROL]) for name, by_seed in exports.items()]
    if ablations:
        columns = ("worth", "worth_low", "worth_high")
        for row in table:
            if row["method"] in ablations:
                worth = _gain(held_out, exports[first_name], exports[row["method"]])
                row.update(zip(columns, worth, strict=True))
            else:
                row.update(dict.fromkeys(columns))
    return table


def _without_each_source(run: Run, settings: Settings) -> dict[str, Settings]:
    names = run.data().manifest.source_names.names
    if len(names) < 2 or not settings.uses_source:
        raise UserError("--leave_one_out needs several sources, and a first method that uses them")
    quoted = {name: quote_name(name) for name in names}
    return {f"without {name}": with_bindings(settings, {"Transfer.without": quoted[name]}) for name in names}


def _prepare_each(run: Run, logs: Logs | files.PathLike, methods: Mapping[str, Settings]) -> dict[Preparation, HeldOut]:
    """The data for each `Preparation` that a method has. All have the same rows in each split."""
    prepared = {next(iter(methods.values())).preparation: HeldOut(run.data())}
    for name, settings in methods.items():
        check_source(run.data().manifest.origin.flags, settings)
        if settings.preparation not in prepared:
            if not isinstance(logs, Logs):
                raise UserError(f"{name} has other Preparation settings than {logs}; give the logs in its place")
            data = prepare(logs, run.path(f"data-{len(prepared)}"), settings.preparation)
            prepared[settings.preparation] = HeldOut(data)
    return prepared


def _train(run: Run, name: str, settings: Settings, seed: int, held_out: HeldOut, show_progress: bool) -> Scored:
    """Trains one method with one seed, and scores the held-out rows."""
    seeded = dataclasses.replace(settings, seed=seed)
    folder = f"{urllib.parse.quote(name, safe=' ')}-{seed}"
    job = Job(held_out.data, seeded, run.checkpoints(folder), run.path("tensorboard", folder))
    fit(job, Devices("single"), show_progress)
    gc.collect()
    return Scored.of(held_out, seeded, run.checkpoints(folder))


def _fall_back(held_out: HeldOut, trained: list[Scored], controls: list[Scored]) -> list[Scored]:
    """Each model with the scores that its export would give."""

    def exported(model: Scored, control: Scored) -> Scored:
        chosen = choice.choose(held_out, model, control if model.settings.transfer.control else None)
        return dataclasses.replace(model, scores=chosen.scores)

    return list(map(exported, trained, controls))


def _gain(held_out: HeldOut, models: list[Scored], others: list[Scored]) -> tuple[float, float, float]:
    """The gain in AUC of `models` over `others`, each with a model for each seed, and the ends of its interval."""
    split = held_out.verdict_split
    scores = [model.scores[split][:, 0] for model in models]
    baselines = [other.scores[split][:, 0] for other in others]
    gain = intervals.difference(held_out.outcomes(split), scores, baselines)
    assert gain
    return gain.value, gain.low, gain.high


def _row(name: str, held_out: HeldOut, models: list[Scored], controls: list[Scored]) -> dict[str, Any]:
    split = held_out.verdict_split
    measured = {
        split_name: [metrics.measure(held_out.outcomes(split_name), model.scores[split_name][:, 0]) for model in models]
        for split_name in {"valid", split}
    }

    def by_seed(split: str, figure: str) -> np.ndarray:
        return np.array([figures[figure] for figures in measured[split]])

    return {
        "method": name,
        "rows": split,
        "seeds": len(models),
        "valid_auc": float(by_seed("valid", "auc").mean()),
        "valid_log_loss": float(by_seed("valid", "log_loss").mean()),
        "auc": float(by_seed(split, "auc").mean()),
        "auc_sd": float(by_seed(split, "auc").std(ddof=1)) if len(models) > 1 else 0.0,
        "log_loss": float(by_seed(split, "log_loss").mean()),
        **dict(zip(("gain", "gain_low", "gain_high"), _gain(held_out, models, controls), strict=True)),
    }
