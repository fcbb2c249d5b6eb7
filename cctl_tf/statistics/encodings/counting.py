"""Cross-fitting all target encodings: counting each domain fold by fold, while the training rows read their views."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cctl_tf.statistics import logistic
from cctl_tf.statistics.additive import Codes
from cctl_tf.statistics.arrays import evenly
from cctl_tf.statistics.encodings import graph_prior, priors
from cctl_tf.statistics.encodings.layout import Block, EncodingLayout
from cctl_tf.statistics.encodings.sums import GRAPH_PRIOR, ROWS, Priors, Sums, add_borrowed, totals
from cctl_tf.statistics.folds import Folds, OutOfFold
from cctl_tf.statistics.logistic import Observations
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import TARGET_DOMAIN

# Priors are estimated from a quarter of a domain's rows, within these bounds.
_LEAST_SAMPLE_ROWS = 150_000
_MOST_SAMPLE_ROWS = 1_200_000
_LARGE_LOGS = 1_000_000  # Rows in all domains, beyond which a sample has few rows of each id

_Read = Callable[[int, Sums], None]  # Takes a view's number and its sums


def multiple_of(block: Block, known: Mapping[str, Priors]) -> np.float32:
    """The multiple of a source's block that the target borrows."""
    return np.float32(known[block.name].borrowed or 0.0)


@dataclasses.dataclass
class Counting:
    """One pass over the logs.

    Attributes:
        indexes: For each domain, each encoding's value of each row.
        outputs: For each domain, where its rows' out-of-fold values go: the layout's, and then each label's offset.
        priors: By `Block.name`. Those that are missing are estimated, and added.
        earlier: Gives a new array of the sums that a block had before these rows, [len(SUMS), values].
    """

    layout: EncodingLayout
    logs: Sequence[Rows]
    indexes: Sequence[Mapping[int, np.ndarray]]
    folds: Folds
    outputs: Sequence[OutOfFold]
    priors: dict[str, Priors]
    earlier: Callable[[Block], np.ndarray]
    source_rows: bool
    embeds_graph: bool = True

    def run(self) -> dict[tuple[int, int], Sums]:
        """Returns the sums of all rows, by label and domain."""
        embeddings = self._embed_graph()
        shared = [number for number, encoding in enumerate(self.layout.encodings) if encoding.shared]
        target = self.logs[TARGET_DOMAIN]
        sums = {}
        for label in range(self.layout.schema.labels):
            # Every target row needs the sources' effects for its prior means, not only the rows that train the model.
            lenders = [Block(label, domain, number) for domain in self.layout.counted_sources for number in shared]
            source_effects = OutOfFold(target, len(target), self.folds, len(lenders))
            for domain in self.layout.counted_sources:
                sums[label, domain] = self._count_source(label, domain, lenders, source_effects)
            prior_means = self._prior_means(label, lenders, source_effects)
            sums[label, TARGET_DOMAIN] = self._count_target(label, prior_means, embeddings)
        return sums

    def _count_source(self, label: int, domain: int, lenders: list[Block], source_effects: OutOfFold) -> Sums:
        def read(view: int, sums: Sums) -> None:
            self._read(label, domain, view, sums, range(len(self.logs)))
            readers = source_effects.rows_by_view[view]
            for block, effects in zip(lenders, source_effects.view(view), strict=True):
                if block.domain == domain:
                    index = self.indexes[TARGET_DOMAIN][block.encoding][readers]
                    effects[:] = sums.feature(block.encoding, "effect", index)

        sums, observations = self._start(label, domain, {})
        return self._cross_fit(sums, domain, observations, {}, {}, read)

    def _count_target(
        self, label: int, prior_means: Mapping[int, np.ndarray], embeddings: Mapping[int, graph_prior.Embedding]
    ) -> Sums:
        def read_by(domains: range) -> _Read:
            return lambda view, sums: self._read(label, TARGET_DOMAIN, view, sums, domains)

        sums, observations = self._start(label, TARGET_DOMAIN, prior_means)
        readers = range(len(self.logs))
        if prior_means and self.folds.are_random and self.source_rows:
            # In random folds, the prior means of the target's other folds hold a source row's own label. So source
            # rows read sums that were counted without them.
            self._cross_fit(sums.copy(), TARGET_DOMAIN, observations, {}, embeddings, read_by(readers[1:]))
            readers = readers[:1]
        return self._cross_fit(sums, TARGET_DOMAIN, observations, prior_means, embeddings, read_by(readers))

    def _start(self, label: int, domain: int, prior_means: Mapping[int, np.ndarray]) -> tuple[Sums, Observations]:
        """A domain's earlier sums, ready to count its rows; and those rows, with their level as the offset."""
        rows = self.logs[domain]
        indexes = self.indexes[domain]
        blocks = {number: Block(label, domain, number) for number in indexes}
        tables = {number: self.earlier(block) for number, block in blocks.items()}

        values, weight, offset = rows.observations(label, click_rate=0.5)
        earlier_clicks, earlier_rows = totals(tables.values())
        clicks = earlier_clicks + float(np.sum(values * weight, dtype=float))
        click_rate = logistic.smoothed_rate(clicks, earlier_rows + float(np.sum(weight, dtype=float)))
        offset[:] = logistic.log_odds(click_rate)
        observations = Observations(values, weight, offset)

        if any(block.name not in self.priors for block in blocks.values()):
            for number, estimate in self._estimate_priors(domain, observations, prior_means).items():
                self.priors.setdefault(blocks[number].name, estimate)
        log_counts = {}
        for number in self.layout.id_encodings(domain):
            counts = tables[number][ROWS] + np.bincount(indexes[number], minlength=tables[number].shape[1])
            log_counts[number] = np.log1p(counts, dtype=np.float32)
        sums = Sums(tables, {n: self.priors[block.name] for n, block in blocks.items()}, click_rate, log_counts)
        if any(table.any() for table in tables.values()):
            offset += priors.change_of_level(sums, indexes, observations, prior_means)
        return sums, observations

    def _estimate_priors(
        self, domain: int, observations: Observations, prior_means: Mapping[int, np.ndarray]
    ) -> dict[int, Priors]:
        rows = self.logs[domain]
        size = min(max(_LEAST_SAMPLE_ROWS, len(rows) // 4), _MOST_SAMPLE_ROWS)
        sample = rows.cluster_sample(size, self.layout.schema.side(domain).ids.get("user"))
        sampled = observations.take(sample)
        for prior_mean in prior_means.values():
            sampled.offset[:] += prior_mean[sample]
        columns = {n: Codes.of(index[sample], self.layout.size(domain, n)) for n, index in self.indexes[domain].items()}
        is_thin = sum(map(len, self.logs)) > _LARGE_LOGS
        return priors.estimate(columns, sampled, is_thin, borrows=bool(prior_means))

    def _prior_means(self, label: int, lenders: list[Block], source_effects: OutOfFold) -> dict[int, np.ndarray]:
        """For each shared encoding, Σ multiple · the source's effect of each target row, [rows]."""
        target = self.logs[TARGET_DOMAIN]
        if any(self.priors[block.name].borrowed is None for block in lenders):
            sample = evenly(len(target), _LEAST_SAMPLE_ROWS)
            inputs = np.ascontiguousarray(source_effects[sample], np.float32)
            multiples = priors.multiples(inputs, target.take(sample).observations(label), self.layout.schema.sources)
            for block, multiple in zip(lenders, multiples, strict=True):
                self.priors[block.name] = dataclasses.replace(self.priors[block.name], borrowed=multiple)
        prior_means = {block.encoding: np.zeros(len(target), np.float16) for block in lenders}
        for column, block in enumerate(lenders):
            lender = multiple_of(block, self.priors), source_effects.column(column)
            add_borrowed(prior_means[block.encoding], 1.0, [lender])
        return prior_means

    def _embed_graph(self) -> dict[int, graph_prior.Embedding]:
        """For the encodings of the target's user and item id, where each id lies in the graph."""
        ids = self.layout.id_encodings(TARGET_DOMAIN)
        if not (ids and self.embeds_graph):
            return {}
        user, item = ids
        domains = [d for d in (TARGET_DOMAIN, *self.layout.counted_sources) if self.layout.id_encodings(d) == ids]
        edges = [(self.indexes[domain][user], self.indexes[domain][item]) for domain in domains]
        shared = self.layout.encodings[user].shared, self.layout.encodings[item].shared
        return dict(zip(ids, graph_prior.embed(edges, shared), strict=False))

    def _cross_fit(
        self,
        sums: Sums,
        domain: int,
        observations: Observations,
        prior_means: Mapping[int, np.ndarray],
        embeddings: Mapping[int, graph_prior.Embedding],
        read: _Read,
    ) -> Sums:
        rows_by_fold = self.folds.split(self.logs[domain])
        before = {number: sums.tables[number][[ROWS, GRAPH_PRIOR]] for number in embeddings}

        def add(state: Sums, fold: int) -> Sums:
            rows = rows_by_fold[fold].astype(np.intp)
            if len(rows):
                indexes = {number: index[rows] for number, index in self.indexes[domain].items()}
                own_means = {number: means[rows] for number, means in prior_means.items()}
                counted = observations.take(rows)
                if self.folds.have_own_levels:
                    counted.offset[:] += priors.change_of_level(state, indexes, counted, own_means)
                state.add(indexes, counted, own_means)
            return state

        def with_graph_prior(state: Sums) -> Sums:
            """It is kept as a sum over rows, so earlier runs' rows keep what their own graph said."""
            for number, embedding in embeddings.items():
                ids, usual_effect = graph_prior.usual_effects(state, number, embedding)
                earlier_rows, earlier_sum = before[number]
                table = state.tables[number]
                table[GRAPH_PRIOR][ids] = earlier_sum[ids] + (table[ROWS][ids] - earlier_rows[ids]) * usual_effect
            return state

        def read_view(view: int, state: Sums) -> None:
            read(view, with_graph_prior(state) if self.folds.refits_at(view) else state)

        sums = self.folds.cross_fit(sums, add, read_view)
        return with_graph_prior(sums)

    def _read(self, label: int, counted: int, view: int, sums: Sums, domains: range) -> None:
        """Gives the rows of some `domains` that have this view what they read of the sums of the domain `counted`."""
        layout = self.layout
        for domain in domains:
            readers = self.outputs[domain].rows_by_view[view].astype(np.intp)
            if not len(readers):
                continue
            values = self.outputs[domain].view(view)
            indexes = {number: index[readers].astype(np.intp) for number, index in self.indexes[domain].items()}
            effect_columns = layout.effect_columns(domain)
            for column, block, feature in layout.readings(domain):
                if block.label != label or block.domain != counted:
                    continue
                index = indexes[block.encoding]
                values[column] = sums.feature(block.encoding, feature, index)
                if feature == "effect" and layout.lenders(block):  # The row has read the sources' effects already.
                    lenders = [(multiple_of(b, self.priors), values[effect_columns[b]]) for b in layout.lenders(block)]
                    add_borrowed(values[column], sums.shrinkage(block.encoding, index), lenders)
            if domain == counted:
                for number in sums.tables:
                    if not layout.encodings[number].features:
                        values[layout.width + label] += sums.feature(number, "effect", indexes[number])
