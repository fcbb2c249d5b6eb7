"""Cross-fitting all target encodings: counting each domain fold by fold, while the training rows read their views.

This holds the sums, whose size follows the ids. All that touches rows is in `tasks`. Every part counts a fold from the
same sums, and what they add is merged before the next fold.
"""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from cctl_tf.statistics import logistic
from cctl_tf.statistics.additive import Codes
from cctl_tf.statistics.encodings import graph_prior, priors, tasks
from cctl_tf.statistics.encodings.layout import Block, EncodingLayout
from cctl_tf.statistics.encodings.sums import GRAPH_PRIOR, ROWS, Priors, Sums, totals
from cctl_tf.statistics.encodings.tasks import Counted, Reading, Sample
from cctl_tf.statistics.folds import Folds
from cctl_tf.statistics.partitions import Partitions
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import TARGET_DOMAIN

# Priors are estimated from a quarter of a domain's rows, within these bounds.
_LEAST_SAMPLE_ROWS = 150_000
_MOST_SAMPLE_ROWS = 1_200_000
_LARGE_LOGS = 1_000_000  # Rows in all domains, beyond which a sample has few rows of each id


@dataclasses.dataclass
class _Domain:
    """The `tasks.Overview`s of all parts together. `id_rows` has a count for every value."""

    totals: np.ndarray
    fold_rows: np.ndarray
    view_rows: np.ndarray
    id_rows: dict[int, np.ndarray]
    edges: list[list[np.ndarray]] = dataclasses.field(default_factory=list)

    def add(self, part: tasks.Overview) -> None:
        self.totals += part.totals
        self.fold_rows += part.fold_rows
        self.view_rows += part.view_rows
        for number, (values, rows) in part.id_rows.items():
            self.id_rows[number][values] += rows
        self.edges.append(part.edges)


@dataclasses.dataclass
class Counting:
    """One pass over the logs. Each part is left with its readers' values: the layout's, and then each label's offset.

    Attributes:
        priors: By `Block.name`. Those that are missing are estimated, and added.
        earlier: Gives a new array of the sums that a block had before these rows, [len(SUMS), values].
    """

    layout: EncodingLayout
    partitions: Partitions
    indexer: tasks.Indexer
    folds: Folds
    priors: dict[str, Priors]
    earlier: Callable[[Block], np.ndarray]
    source_rows: bool
    embeds_graph: bool = True
    _domains: list[_Domain] = dataclasses.field(default_factory=list)
    _readings: list[Reading] = dataclasses.field(default_factory=list)

    def run(self) -> dict[tuple[int, int], Sums]:
        """Returns the sums of all rows, by label and domain."""
        layout = self.layout
        self._arrange()
        embeddings = self._embed_graph()
        everyone = range(len(self._domains))
        sums = {}
        for label in range(layout.schema.labels):
            for domain in layout.counted_sources:
                sums[label, domain] = self._cross_fit(*self._start(label, domain, borrows=False), {}, everyone)
            lenders = layout.all_lenders(label)
            if lenders:
                self._work_out_prior_means(lenders)
            start, counted = self._start(label, TARGET_DOMAIN, borrows=bool(lenders))
            readers = everyone
            if lenders and self.folds.are_random and self.source_rows and self.partitions.has_readers:
                # In random folds, the prior means of the target's other folds hold a source row's own label. So source
                # rows read sums that were counted without them.
                self._cross_fit(start.copy(), counted._replace(borrows=False), embeddings, everyone[1:])
                readers = everyone[:1]
            sums[label, TARGET_DOMAIN] = self._cross_fit(start, counted, embeddings, readers)
        width = layout.width + layout.schema.labels
        self.partitions.for_each(tasks.keep_out_of_fold, self._readings, self.folds, width, readers_only=True)
        return sums

    def _arrange(self) -> None:
        layout = self.layout
        for domain in range(len(self.partitions.rows)):
            id_rows = {n: np.zeros(layout.size(domain, n), np.int64) for n in layout.id_encodings(domain)}
            by_fold = np.zeros(self.folds.count, int)
            self._domains.append(_Domain(np.zeros((layout.schema.labels, 2)), by_fold, by_fold.copy(), id_rows))
        edges = self.partitions.share_of(graph_prior.MOST_EDGES)
        for overviews in self.partitions.map(tasks.arrange, layout, self.indexer, self.folds, edges):
            for whole, overview in zip(self._domains, overviews, strict=True):
                whole.add(overview)

    def _sample(self, counted: Counted, size: int, cluster_column: str | None = None) -> Sample:
        share = self.partitions.share_of(size)
        return Sample.concatenate(list(self.partitions.map(tasks.sample, counted, self.indexer, share, cluster_column)))

    def _start(self, label: int, domain: int, borrows: bool) -> tuple[Sums, Counted]:
        """A domain's earlier sums, ready to count its rows; and those rows' level as their offset."""
        blocks = {number: Block(label, domain, number) for number in self.layout.indexed(domain)}
        tables = {number: self.earlier(block) for number, block in blocks.items()}
        clicks, rows = self._domains[domain].totals[label] + totals(tables.values())
        click_rate = logistic.smoothed_rate(float(clicks), float(rows))
        counted = Counted(label, domain, logistic.log_odds(click_rate), borrows)

        if any(block.name not in self.priors for block in blocks.values()):
            for number, estimate in self._estimate_priors(counted).items():
                self.priors.setdefault(blocks[number].name, estimate)
        log_counts = {
            number: np.log1p(tables[number][ROWS] + new_rows, dtype=np.float32)
            for number, new_rows in self._domains[domain].id_rows.items()
        }
        sums = Sums(tables, {n: self.priors[block.name] for n, block in blocks.items()}, click_rate, log_counts)
        if any(table.any() for table in tables.values()):
            shift = priors.change_of_level(sums, *self._sample(counted, priors.LEVEL_ROWS))
            counted = counted._replace(offset=counted.offset + shift)
        return sums, counted

    def _estimate_priors(self, counted: Counted) -> dict[int, Priors]:
        domain = counted.domain
        size = min(max(_LEAST_SAMPLE_ROWS, self.partitions.rows[domain] // 4), _MOST_SAMPLE_ROWS)
        sample = self._sample(counted, size, self.layout.schema.side(domain).ids.get("user"))
        sizes = {number: self.layout.size(domain, number) for number in sample.indexes}
        return self.partitions.run(_estimate_priors, sample, sizes, sum(self.partitions.rows) > _LARGE_LOGS)

    def _work_out_prior_means(self, lenders: list[Block]) -> None:
        """Every target row needs the sources' effects for its prior means, not only the rows that train the model."""
        size = self.partitions.share_of(_LEAST_SAMPLE_ROWS)
        effects, rows = zip(*self.partitions.map(tasks.collect_lent_effects, lenders, size), strict=True)
        if any(self.priors[block.name].borrowed is None for block in lenders):
            inputs = np.ascontiguousarray(np.concatenate(effects), np.float32)
            observations = Rows.concatenate(rows).observations(lenders[0].label)
            multiples = priors.multiples(inputs, observations, self.layout.schema.sources)
            for block, multiple in zip(lenders, multiples, strict=True):
                self.priors[block.name] = dataclasses.replace(self.priors[block.name], borrowed=multiple)
        self.partitions.for_each(tasks.keep_prior_means, lenders, self.priors)

    def _embed_graph(self) -> dict[int, graph_prior.Embedding]:
        """For the encodings of the target's user and item id, where each id lies in the graph."""
        ids = self.layout.id_encodings(TARGET_DOMAIN)
        if not (ids and self.embeds_graph):
            return {}
        user, item = ids
        edges = []
        for domain in (TARGET_DOMAIN, *self.layout.counted_sources):
            if self.layout.id_encodings(domain) == ids:
                users, items = map(np.concatenate, zip(*self._domains[domain].edges, strict=True))
                edges.append((users, items))
        shared = self.layout.encodings[user].shared, self.layout.encodings[item].shared
        return dict(zip(ids, self.partitions.run(graph_prior.embed, edges, shared), strict=False))

    def _cross_fit(
        self, sums: Sums, counted: Counted, embeddings: Mapping[int, graph_prior.Embedding], readers: range
    ) -> Sums:
        """Counts a domain into `sums`, and lets the rows of the domains `readers` read their views."""
        partitions = self.partitions
        before = {number: sums.tables[number][[ROWS, GRAPH_PRIOR]] for number in embeddings}
        is_alone = partitions.count == 1
        is_lent = counted.domain != TARGET_DOMAIN

        def add(state: Sums, fold: int) -> Sums:
            if self._domains[counted.domain].fold_rows[fold]:
                parts = partitions.map(tasks.count_fold, counted, fold, state, self.folds.have_own_levels, is_alone)
                if is_alone:
                    state.assign(*parts)
                else:
                    state.add_differences(parts)
            return state

        def with_graph_prior(state: Sums) -> Sums:
            """It is kept as a sum over rows, so earlier runs' rows keep what their own graph said."""
            for number, embedding in embeddings.items():
                ids, usual_effect = graph_prior.usual_effects(state, number, embedding)
                earlier_rows, earlier_sum = before[number]
                table = state.tables[number]
                table[GRAPH_PRIOR][ids] = earlier_sum[ids] + (table[ROWS][ids] - earlier_rows[ids]) * usual_effect
            return state

        def read(view: int, state: Sums) -> None:
            if self.folds.refits_at(view):
                state = with_graph_prior(state)
            if any(domain.view_rows[view] for domain in self._domains):
                reading = Reading(counted.label, counted.domain, view, readers)
                self._readings.append(reading)
                partitions.for_each(tasks.read_view, reading, state, self.layout, self.priors, readers_only=not is_lent)

        return with_graph_prior(self.folds.cross_fit(sums, add, read))


def _estimate_priors(sample: Sample, sizes: Mapping[int, int], is_thin: bool) -> dict[int, Priors]:
    observations = sample.observations.with_offset(sample.observations.offset.copy())
    for prior_mean in sample.prior_means.values():
        observations.offset[:] += prior_mean
    columns = {number: Codes.of(index, sizes[number]) for number, index in sample.indexes.items()}
    return priors.estimate(columns, observations, is_thin, borrows=bool(sample.prior_means))
