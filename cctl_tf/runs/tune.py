"""Searching for settings on validation rows, with Optuna."""

import gc
import os
from typing import Any

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.errors import Note, Say, UserError, silent
from cctl_tf.evaluation import metrics
from cctl_tf.report import tables, words
from cctl_tf.runs.folder import Run
from cctl_tf.runs.held_out import HeldOut, Scored
from cctl_tf.runs.train import check_settings, take_data
from cctl_tf.settings import Logs, Settings, bindings, with_bindings
from cctl_tf.storage.checkpoints import Progress
from cctl_tf.training.fit import fit
from cctl_tf.training.job import Job
from cctl_tf.training.strategies import Devices

# A pair of floats is a range, searched on a log scale. A list has choices.
SPACE: dict[str, Any] = {
    "Optimizer.dense_rate": (5e-4, 2e-2),
    "Optimizer.embedding_rate": (0.01, 0.3),
    "Optimizer.bias_prior": (1.0, 100.0),
    "Optimizer.vector_prior": (2.0, 200.0),
    "Network.backbone": ["deepfm", "mlp", "dcn"],
    "Network.units": [(64, 32), (32,), (128, 64), (256, 128, 64)],
    "Network.embedding_size": [8, 4, 16],
    "Network.folds": [8, 4, 16],
    "Network.crosses": [6, 0, 12],
    "Transfer.adaptive": [True, False],
}
_RANDOM_TRIALS = 6  # The TPE sampler needs some results before it can model them.
_UNPRUNED_TRIALS = 3  # The median pruner needs some finished trials to take a median of.
_UNPRUNED_EVALUATIONS = 5  # A trial gets so many before it may be pruned, so that slow starters have a chance.


@checked
def tune(
    logs: Logs | files.PathLike,
    output_dir: files.PathLike,
    settings: Settings | None = None,
    trials: int = 20,
    *,
    say: Say | None = None,
) -> dict[str, Any]:
    """Tries settings until there have been `trials`, and writes the best as best.gin. Called again, it goes on.

    The first trial has the given settings. Those of them that are not at their defaults stay as they are.

    Returns:
        The "gin" file, the settings that were "changed", and the winner's figures on "valid" and any "test" rows.
    """
    try:
        import optuna
    except ImportError as error:
        raise UserError('tune needs Optuna: pip install ".[tune]"') from error
    run = Run(output_dir)
    given = settings or Settings()
    tell = say or silent
    if trials < 1:
        raise UserError("tune needs at least one trial")
    check_settings(given)
    start = bindings(given)
    default = bindings(Settings())
    space = {name: values for name, values in SPACE.items() if start[name] == default[name]}

    def changes(trial: Any) -> dict[str, Any]:
        """The trial's settings that differ from the given ones."""
        suggested = {name: _suggest(trial, name, values) for name, values in space.items()}
        return {name: value for name, value in suggested.items() if value != start[name]}

    def objective(trial: Any) -> float:
        def prune(progress: Progress) -> None:
            if "valid_auc" in progress.history[-1]:
                trial.report(progress.best_auc, sum("valid_auc" in figures for figures in progress.history))
                if trial.should_prune():
                    raise optuna.TrialPruned

        name = f"trial-{trial.number}"
        trial_settings = with_bindings(given, changes(trial))
        job = Job(run.data(), trial_settings, run.checkpoints(name), run.path("tensorboard", name))
        return fit(job, Devices("single"), bool(say), [prune]).best_auc

    def tidy(study: Any, trial: Any) -> None:
        """Only the best trial's checkpoints are kept."""
        for name in set(files.entries(run.path("checkpoints"))) - {f"trial-{study.best_trial.number}"}:
            files.remove(run.path("checkpoints", name))
        result = f"validation AUC {trial.value:.4f}" if trial.state.name == "COMPLETE" else "pruned"
        tell(f"Trial {trial.number}: {result}; the best is {study.best_value:.4f}")
        gc.collect()

    with files.locked(run.folder):
        if files.is_object_store(run.folder):  # The journal of trials is appended to.
            raise UserError(f"{run.folder} is in a bucket; tune needs a local --output_dir")
        run.claim({"command": "tune"}, {"": given})
        take_data(run, logs, given)
        manifest = run.data().manifest
        words.tell_data(manifest.summary, tell)
        for caveat in words.comparing_caveats(manifest.has_events, manifest.has_target):
            tell(Note(caveat))
        study = _open_study(optuna, run, given.seed)
        done = sum(trial.state.name in ("COMPLETE", "PRUNED") for trial in study.trials)
        if not done:  # The first trial has the given settings: each list of choices starts with the default.
            study.enqueue_trial(
                {name: start[name] if isinstance(values, tuple) else 0 for name, values in space.items()}
            )
        study.optimize(objective, n_trials=max(trials - done, 0), callbacks=[tidy])

        changed = changes(study.best_trial)
        best = with_bindings(given, changed)
        held_out = HeldOut(run.data())
        scored = Scored.of(held_out, best, run.checkpoints(f"trial-{study.best_trial.number}"))
        figures = {
            split: metrics.measure(held_out.outcomes(split), scores[:, 0]) for split, scores in scored.scores.items()
        }
        run.write_config(best, "best.gin")
    lines = "".join(f"\n  {name} = {value!r}" for name, value in changed.items()) or " nothing"
    table = tables.aligned(tables.figures({f"the winner, {split}": measured for split, measured in figures.items()}))
    tell(f"\n{table}\n\nIt changes{lines}\nTrain with --gin_file={run.path('best.gin')}")
    return {"gin": run.path("best.gin"), "changed": changed, **figures}


def _suggest(trial: Any, name: str, values: Any) -> Any:
    """Draws from a range, rounding to two significant digits, or from a list of choices by index."""
    if isinstance(values, tuple):
        return float(f"{trial.suggest_float(name, *values, log=True):.2g}")
    return values[trial.suggest_categorical(name, range(len(values)))]


def _open_study(optuna: Any, run: Run, seed: int) -> Any:
    """Creates or resumes the run's study, with a tree-structured Parzen estimator (TPE) and median pruning."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = optuna.storages.JournalStorage(_journal(optuna, run.path("trials.jsonl")))
    pruner = optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS, n_warmup_steps=_UNPRUNED_EVALUATIONS)
    study = optuna.create_study(
        storage=storage, pruner=pruner, study_name="tune", direction="maximize", load_if_exists=True
    )
    # The seed moves on with the trials, so that a resumed search does not repeat its first draws.
    study.sampler = optuna.samplers.TPESampler(seed=seed + len(study.trials), n_startup_trials=_RANDOM_TRIALS)
    return study


def _journal(optuna: Any, path: str) -> Any:
    """The folder is locked already, so a lock that a killed search left behind can go."""
    files.remove(f"{path}.lock")
    journal = optuna.storages.journal
    return journal.JournalFileBackend(os.path.abspath(path), journal.JournalFileOpenLock(os.path.abspath(path)))
