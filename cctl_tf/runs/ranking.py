"""Measuring models of events alone by the top lists that they give over the whole catalogue."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from cctl_tf import files
from cctl_tf.dataset import catalogue as catalogues
from cctl_tf.dataset import outcomes
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.evaluation import metrics, top_lists
from cctl_tf.evaluation.top_lists import POPULAR, TOP
from cctl_tf.features.columns import Columns, raw_tensors
from cctl_tf.io.parallel import map_ahead
from cctl_tf.runs.held_out import Scored
from cctl_tf.serving import retrieval
from cctl_tf.serving.chosen import Calibrated, Chosen
from cctl_tf.serving.retrieval import Catalogue, Raw, Scorer
from cctl_tf.serving.traced import Traced
from cctl_tf.serving.trained import Trained
from cctl_tf.spec import TARGET
from cctl_tf.statistics.arrays import evenly

_MOST_EVENTS = 2000  # Of a run's held-out events. They give NDCG to about 0.005.


def of_run(data: Prepared, split: str, scored: Mapping[str, Scored]) -> dict[str, Any]:
    """The `top_lists.measure` of a run's models on a held-out split, among the items of its training events."""
    columns = data.manifest.columns[TARGET]
    events = files.read_parquet(data.held_out_path(split))
    events = events.filter(events["label"])
    events = events.take(evenly(len(events), _MOST_EVENTS))
    items = files.read_parquet(data.catalogue_path)
    items = items.filter(pc.greater(items["trained_clicks"], 0))
    with tf.device("CPU"):
        models = {
            name: Chosen(Calibrated(Trained(data, model.settings, model.checkpoints), model.calibrations))
            for name, model in scored.items()
        }
        scorers = {name: Traced(chosen, histories=True).scorer for name, chosen in models.items()}
        users = raw_tensors(events, [feature for feature in columns.inputs if feature.token != "item"])
        figures = measure(scorers, columns, events, users, raw_tensors(items, catalogues.features(columns)))
    return {"split": split, **figures}


def measure(
    scorers: Mapping[str, Scorer], columns: Columns, events: pa.Table, users: Raw, items: Raw
) -> dict[str, Any]:
    """Ranks the `items`, the most popular first, for each of some staged events, whose other columns are `users`."""
    item_id = columns.ids["item"]
    ids = pa.array(np.asarray(items[item_id.name]), pa.binary())
    wanted = pc.index_in(events[item_id.staged].cast(pa.binary()), ids).fill_null(-1).to_numpy()
    anchors = {name: tf.gather(column, evenly(len(events), retrieval.ANCHORS)) for name, column in users.items()}
    lists = {}
    for name, scorer in scorers.items():
        catalogue = Catalogue.of(scorer, items, len(ids), anchors)
        lists[name] = _top_lists(scorer, catalogue, users, len(events))
    lists[POPULAR] = _most_popular(retrieval.excluded_rows(scorer, catalogue, users).numpy(), len(events), len(ids))
    user = metrics.separate_blanks(outcomes.codes(events[columns.ids["user"].staged]))
    return top_lists.measure(lists, wanted, user, len(ids))


def _top_lists(scorer: Scorer, catalogue: Catalogue, users: Raw, count: int) -> np.ndarray:
    step = catalogue.users_per_call(TOP)

    def from_user(start: int) -> np.ndarray:
        some = {name: column[start : start + step] for name, column in users.items()}
        return retrieval.best(scorer, catalogue, some, TOP).rows.numpy()

    return np.concatenate(list(map_ahead(from_user, range(0, count, step))))


def _most_popular(excluded: np.ndarray, users: int, items: int) -> np.ndarray:
    """Each user's first items that are not among the `excluded` pairs, [users, top], and then −1."""
    lists = np.full((users, TOP), -1)
    by_user = np.split(excluded[:, 1], np.searchsorted(excluded[:, 0], np.arange(1, users)))
    for user, had in enumerate(by_user):
        first = np.setdiff1d(np.arange(min(TOP + len(had), items)), had, assume_unique=True)[:TOP]
        lists[user, : len(first)] = first
    return lists
