"""Each statistic counted in parts by user, against the same rows counted as one."""

import dataclasses
import pickle

import numpy as np
import outside
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cctl_tf.statistics import Field, Folds, Rows, Schema, Side, graph, logistic
from cctl_tf.statistics.affinities import Affinities, Affinity, item_model
from cctl_tf.statistics.encodings import FEATURES, Encoding, TargetEncodings
from cctl_tf.statistics.indicators import Indicators
from cctl_tf.statistics.matches import Match, ProfileMatch
from cctl_tf.statistics.partitions import OUT_OF_FOLD, InMemory, Partitions
from cctl_tf.statistics.pieces import PieceEncodings
from cctl_tf.statistics.recent import Recent, RecentCounts
from cctl_tf.statistics.rows import Cells
from cctl_tf.statistics.tastes import Taste, Tastes
from cctl_tf.tasks import stash

SIZES = {"user": 60, "item": 16, "page": 4}
VECTORS = np.random.default_rng(0).normal(size=(SIZES["item"], 5)).astype(np.float32)
TITLES = np.random.default_rng(0).integers(-1, SIZES["item"], (SIZES["item"], 3))
FIELDS = {name: Field(size, name.replace("page", "context"), shared=True, size=size) for name, size in SIZES.items()}
FIELDS["vector"] = Field(0, "item", shared=True, size=5, is_dense=True, is_content=True)
FIELDS["title"] = Field(0, "item", shared=True, size=SIZES["item"], is_content=True)
SIDE = Side(FIELDS, {"user": "user", "item": "item"})
SCHEMA = Schema(SIDE, SIDE, sources=1)
ENCODINGS = [
    Encoding(["user"], list(FEATURES), shared=True),
    Encoding(["item"], list(FEATURES), shared=True),
    Encoding(["item", "page"], ["lift", "count", "effect"], shared=True),
    Encoding(["page"], []),
]
STATISTICS = {
    "encodings": TargetEncodings(SCHEMA, ENCODINGS, counts_sources=True, source_rows=True),
    "match": ProfileMatch(SCHEMA, Match("vector", 4, shared=True, follows_users=True, described=2)),
    "tastes": Tastes(SCHEMA, Taste(rank=3, neighbours=64, meetings=True, with_sources=True)),
    "the target's tastes": Tastes(SCHEMA, Taste(rank=0, neighbours=64, meetings=True)),
    "affinities": Affinities(SCHEMA, Affinity(rank=3, slots=16, timed=True, with_sources=True)),
    "pieces": PieceEncodings(SCHEMA, "title", shared=True),
    "recent users": RecentCounts(SCHEMA, Recent("user", 0.1, [0.5, 0.5])),
    "recent items": RecentCounts(SCHEMA, Recent("item", 0.1, [0.5, 0.5])),
    "indicators": Indicators(SCHEMA, {"page": 3}),
    "outside": outside.UserRate(SCHEMA),
}


def log(rows, seed):
    random = np.random.default_rng(seed)
    columns = {name: random.integers(1, size, rows) for name, size in SIZES.items()}
    label = random.random(rows) < logistic.sigmoid(VECTORS[columns["item"], 0] + np.sin(columns["user"]))
    position, time = random.random((2, rows), np.float32)
    cells = {"vector": Cells(VECTORS, columns["item"]), "title": Cells(TITLES, columns["item"])}
    return Rows(columns, label[:, None].astype("f"), np.ones(rows, "f"), position, time, cells)


LOGS, EARLIER, FRESH = [log(1500, 0), log(2500, 1)], [log(300, 2), log(300, 3)], log(200, 4)
FIRST = [1500, 40]
FOLDS = {"random": Folds(4), "timed": Folds.by_time(6, [rows.time for rows in LOGS], 0.1)}


def sent(value):
    """As a task on another machine gets it: a copy whose arrays cannot be written."""
    buffers = []
    pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(pickled, buffers=[bytes(buffer.raw()) for buffer in buffers])


class ByUser(Partitions):
    """The last part has no rows."""

    def __init__(self, logs, first, count):
        self.logs, self.count, self.rows, self.has_readers = logs, count, list(map(len, logs)), any(first)
        self.indexes = [
            [np.flatnonzero(rows.columns["user"] % (count - 1) == n) for rows in logs] for n in range(count)
        ]
        self.parts = []
        for number, indexes in enumerate(self.indexes):
            own_first = [int(own.searchsorted(rows)) for own, rows in zip(indexes, first, strict=True)]
            self.parts.append(InMemory([rows.take(own) for rows, own in zip(logs, indexes, strict=True)], own_first))
            self.parts[-1].number = number

    def map(self, task, *arguments, readers_only=False):
        task, arguments = sent((task, arguments))
        return (sent(task(part, *arguments)) for part in self.parts if part.has_readers or not readers_only)

    def on_sample(self, task, *arguments, with_sources=True):
        return self.run(task, InMemory(self.logs, [0] * len(self.logs)), *arguments)

    def run(self, function, *arguments):
        return sent(sent(function)(*sent(arguments)))

    def out_of_fold(self, domain):
        read = [(part.kept(OUT_OF_FOLD)[domain][:], own[domain]) for part, own in self.readers()]
        order = np.argsort(np.concatenate([indexes[: len(values)] for values, indexes in read]))
        return np.concatenate([values for values, _ in read])[order]

    def readers(self):
        return [(part, own) for part, own in zip(self.parts, self.indexes, strict=True) if part.has_readers]


def assert_alike(statistic, apart, whole):
    apart, whole = (values[:, : statistic.width].astype(float) for values in (apart, whole))
    exact = np.ones(statistic.width, bool)
    if isinstance(statistic, TargetEncodings):  # Parts take their Newton steps side by side.
        features = np.array([wanted.feature for wanted in statistic.layout.inputs])
        exact = np.isin(features, ["lift", "count", "popularity"])
        assert np.abs(apart - whole)[:, features == "effect"].mean() < 0.05 < whole[:, features == "effect"].std() / 5
    assert whole.any()
    np.testing.assert_allclose(apart[:, exact], whole[:, exact], atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("folds", FOLDS.values(), ids=FOLDS)
@pytest.mark.parametrize("statistic", STATISTICS.values(), ids=STATISTICS)
def test_parts_count_and_read_what_the_whole_does(statistic, folds, goes_on, monkeypatch):
    monkeypatch.setattr(graph, "_MERGED_ENTRIES", 256)
    monkeypatch.setattr(graph, "_SAMPLED_ENTRY", 16)
    start = statistic.partial_fit(EARLIER, folds) if goes_on else statistic
    whole, outputs = start.fit_transform(LOGS, folds, FIRST)
    parts = ByUser(LOGS, FIRST, 4)
    assert_alike(statistic, start.fit_partitions(parts, folds).transform(FRESH), whole.transform(FRESH))
    for domain, output in enumerate(outputs):
        assert_alike(statistic, parts.out_of_fold(domain), output[:])
    without_readers = start.fit_partitions(ByUser(LOGS, [0, 0], 3), folds)
    assert_alike(statistic, without_readers.transform(FRESH), whole.transform(FRESH))


@settings(max_examples=10)
@given(st.integers(3, 12))
def test_one_encodings_effects_are_the_same_in_any_number_of_parts(count):
    folds = FOLDS["timed"]
    start = TargetEncodings(SCHEMA, [Encoding(["item"], ["effect"])]).partial_fit([log(1000, 5)], folds)
    apart = start.fit_partitions(ByUser(LOGS[:1], [0], count), folds)
    np.testing.assert_allclose(apart.transform(FRESH), start.partial_fit(LOGS[:1], folds).transform(FRESH), atol=1e-4)


def test_views_of_affinities_have_all_users_totals_although_only_a_sample_is_read(monkeypatch):
    monkeypatch.setattr(item_model, "_MOST_ENTRIES", 250)
    statistic = dataclasses.replace(STATISTICS["affinities"], affinity=Affinity(3, 16, with_sources=True))
    is_query = [np.arange(len(rows)) < 8 for rows in LOGS]
    logs = [
        dataclasses.replace(r, position=np.where(q, 0, np.float32(0.9))) for r, q in zip(LOGS, is_query, strict=True)
    ]
    parts = ByUser(logs, [8, 8], 4)
    statistic.fit_partitions(parts, Folds(4))
    _, (whole, _) = statistic.fit_transform(logs, Folds(4), [8, 8])
    totals = statistic.parts["item"]
    np.testing.assert_array_equal(parts.out_of_fold(0)[:, totals], whole[:][:, totals])


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from(["u1", "f2", "i8"])), max_size=4), st.booleans())
def test_a_stash_gives_its_arrays_back_and_is_not_whole_if_cut_short(tmp_path_factory, shapes, mapped):
    path = tmp_path_factory.mktemp("stash") / "value"
    value = {"arrays": [np.arange(3 * rows).astype(dtype).reshape(rows, 3).T for rows, dtype in shapes], "name": "x"}
    stash.save(str(path), value)
    np.testing.assert_equal(stash.load(str(path), mapped), value)
    assert stash.is_whole(str(path))
    path.write_bytes(path.read_bytes()[:-1])
    assert not stash.is_whole(str(path))
