"""The chosen model as traced functions of raw columns, which an export's signatures then share."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.features import Feature
from cctl_tf.features.kinds.history import HISTORY, History
from cctl_tf.features.kinds.lists import Sequence as ItemList
from cctl_tf.layers.statistics.affinities import AffinitiesLayer
from cctl_tf.layers.statistics.graph import REQUEST_CLICKS, GraphLayer, Requests
from cctl_tf.serving import retrieval
from cctl_tf.serving.chosen import Chosen
from cctl_tf.serving.retrieval import Raw, Scorer
from cctl_tf.spec import SOURCE, TARGET

SOURCE_CLICKS = " source clicks"  # The name of the feature that reads a request's source history
_TEXTS = tf.TensorSpec([None], tf.string)
_PAIRS = tf.TensorSpec([None, 2], tf.int32)


def scorer_of(
    score: Callable[[Raw], Any],
    functions: Mapping[str, Callable[..., tf.Tensor]],
    ids: Mapping[str, str],
    histories: list[str],
) -> Scorer:
    """Lets `Traced.functions`, which take single columns, take the raw columns by name.

    Args:
        ids, histories: The names of the user and the item id, and of the lists of clicks on each side.
    """

    def requests(users: Raw) -> list[tf.Tensor]:
        columns = [users[ids["user"]], *(users.get(name, tf.constant([""])) for name in histories)]
        return [tf.broadcast_to(columns[0], [retrieval.count_rows(users)]), *columns[1:]]

    if not functions:
        return Scorer(score)
    return Scorer(
        score,
        item_indexes=lambda items: functions["item_indexes"](tf.convert_to_tensor(items[ids["item"]])),
        related=(lambda users, *rest: functions["related"](*requests(users), *rest))
        if "related" in functions
        else None,
        had=(lambda users: functions["had"](*requests(users))) if "had" in functions else None,
    )


class Traced:
    """Traces the encoder and the model once. Without `traces` its functions run eagerly, which suits a few calls.

    Attributes:
        features: What a request may hold: the inputs, and any lists of clicks.
        functions: The parts of a `Scorer` other than `score`, as far as the model has them.
    """

    def __init__(self, chosen: Chosen, histories: bool, traces: bool = True) -> None:
        data = chosen.main.model.data
        self._chosen = chosen
        self._manifest = data.manifest
        columns = data.manifest.columns[TARGET]
        architectures = [part.model.layout.architecture for part in chosen.parts]
        self.features: list[Feature] = [feature for feature in columns if feature.served]
        if any(architecture.reads_source_clicks for architecture in architectures):
            vocabulary = data.manifest.columns[SOURCE].ids["item"].vocabulary
            self.features.append(ItemList(SOURCE_CLICKS, "user", vocabulary=vocabulary))
        has_source_ids = any(architecture.source_ids for architecture in architectures)
        self.encoder = data.encoder(TARGET, self.features, histories, has_source_ids)

        # These compare an item with the user's clicks, so a request's history can bring them up to date.
        compares = any(part.matches or part.tastes or part.affinities for part in architectures)
        self._reads_clicks = len(columns.ids) == 2 and compares
        if self._reads_clicks and not columns.get(HISTORY):
            self.features.append(History(HISTORY, "user"))
        specs = [feature.spec() for feature in self.features]
        self._traces = traces
        self._score = self._trace(self._score_columns, specs)
        self.functions = self._retrieval_functions()
        self.scorer = scorer_of(self.score, self.functions, columns.id_names, [HISTORY, SOURCE_CLICKS])

    def score(self, raw: Raw) -> tf.Tensor:
        """[rows, labels]. A history that is left out is one blank, which stands for all rows."""
        return self._score([raw.get(feature.name, tf.constant([""])) for feature in self.features])

    def _trace(self, function: Callable[..., tf.Tensor], *specs: Any) -> Any:
        return tf.function(function, autograph=False).get_concrete_function(*specs) if self._traces else function

    def _listed(self, raw: Raw) -> dict[str, tf.Tensor]:
        """The indexes of the items in each side's list of clicks."""
        names = [feature.name for feature in self.features] if self._reads_clicks else []
        return {
            side: self.encoder.listed_items(raw[name], self._manifest.columns[side].ids["item"].vocabulary)
            for side, name in ((TARGET, HISTORY), (SOURCE, SOURCE_CLICKS))
            if name in names
        }

    def records(self, raw: Raw) -> Batch:
        """What the model reads of raw columns."""
        blank = tf.constant([""])
        raw = {feature.name: raw.get(feature.name, blank) for feature in self.features}
        batch = self.encoder(raw)
        batch |= {REQUEST_CLICKS[side]: listed for side, listed in self._listed(raw).items()}
        if self._reads_clicks:
            batch["fresh"] = self.encoder.fresh_clicks(batch[REQUEST_CLICKS[TARGET]], batch)
        return batch

    def _score_columns(self, given: list[tf.Tensor]) -> tf.Tensor:
        raw = {feature.name: column for feature, column in zip(self.features, given, strict=True)}
        return self._chosen.in_graph(self.records(raw))

    def _retrieval_functions(self) -> dict[str, Any]:
        statistics = self._chosen.main.model.ranker.statistics.parts.values()
        layers = [layer for layer in statistics if isinstance(layer, GraphLayer)]
        ids = self._manifest.columns[TARGET].ids

        def indexes(token: str, values: tf.Tensor) -> tf.Tensor:
            return tf.reshape(self.encoder.encode(ids[token], values), [-1])

        def requests(users: tf.Tensor, history: tf.Tensor, source_history: tf.Tensor) -> Requests:
            return Requests(indexes("user", users), self._listed({HISTORY: history, SOURCE_CLICKS: source_history}))

        def related(*arguments: tf.Tensor) -> tf.Tensor:
            *columns, offered, excluded, count = arguments
            asked = requests(*columns)
            lists = []
            for scores in (scores for layer in layers for scores in layer.item_scores(asked)):
                own_offered = tf.gather(offered, tf.minimum(tf.range(scores.shape[1]), tf.size(offered) - 1))
                lists.append(retrieval.best_of(scores + own_offered, excluded, count))
            return tf.concat(lists, axis=1)

        trace = self._trace
        functions = {}
        if any(layer.retrieves for layer in layers):
            further = tf.TensorSpec([None]), _PAIRS, tf.TensorSpec([], tf.int32)
            functions["related"] = trace(related, _TEXTS, _TEXTS, _TEXTS, *further)
        of_events = next((layer for layer in layers if isinstance(layer, AffinitiesLayer)), None)
        if of_events and not self._manifest.users_repeat:
            functions["had"] = trace(lambda *columns: of_events.had(requests(*columns)), _TEXTS, _TEXTS, _TEXTS)
        if functions:
            functions["item_indexes"] = trace(lambda items: indexes("item", items), _TEXTS)
        return functions
