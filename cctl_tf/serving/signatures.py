"""The serving signatures, and writing them as a SavedModel."""

import keyword
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from cctl_tf import files
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.features import Feature
from cctl_tf.features.columns import Columns, from_examples
from cctl_tf.features.encoder import Encoder
from cctl_tf.features.kinds.history import HISTORY, History
from cctl_tf.features.kinds.lists import Sequence as ItemList
from cctl_tf.layers.statistics.tastes import REQUEST_CLICKS
from cctl_tf.serving.chosen import Chosen
from cctl_tf.spec import SOURCE, TARGET

DEFAULT = "serving_default"
WITH_HISTORY = "with_history"
WITH_HISTORIES = "with_histories"
_SOURCE_CLICKS = " source clicks"  # The name of the feature that reads a request's source history

# A function from raw columns, by name, to each of `score_names`, [batch].
_Scorer = Callable[[Mapping[str, tf.Tensor]], dict[str, tf.Tensor]]


def score_names(labels: Sequence[str]) -> list[str]:
    """Returns the name of each label's output."""
    return ["score", *(f"score_{label}" for label in labels[1:])]


def argument_name(name: str) -> str:
    """Returns the name of a column's argument in a signature.

    TensorFlow takes only Python identifiers, so any other name gets a stand-in. Python callers see the stand-in, while
    TF Serving sees the column's true name.
    """
    if name.isascii() and name.isidentifier() and name[0] != "_" and name != "self" and not keyword.iskeyword(name):
        return name
    return f"column_{name.encode().hex()}"


def history_inputs(columns: Columns) -> list[str]:
    """The inputs that bring a user's latest clicks in the target and in the sources. No column has their names."""
    names = []
    for name in ("history", "source_history"):
        while columns.get(name):
            name = f"fresh_{name}"
        names.append(name)
    return names


def save(chosen: Chosen, histories: bool, folder: str) -> None:
    """Writes a SavedModel whose signatures all return each of `score_names`, [batch].

    serving_default          each raw column, [batch]
    candidates               item columns [batch], and all others [1]
    examples                 serialized tf.Example, [batch]
    with_history, candidates_with_history
                             the first two with a `history`, where the model has histories, matches or tastes
    with_histories, candidates_with_histories
                             those with a `source_history` too, where its tastes count the sources' clicks
    """
    data = chosen.main.model.data
    manifest = data.manifest
    columns = manifest.columns[TARGET]
    architectures = [part.model.layout.architecture for part in chosen.parts]
    features = [feature for feature in columns if feature.served]
    if any(taste.with_sources and taste.label == 0 for part in architectures for taste in part.tastes):
        vocabulary = manifest.columns[SOURCE].ids["item"].vocabulary
        features.append(ItemList(_SOURCE_CLICKS, "user", vocabulary=vocabulary))
    has_source_ids = any(architecture.source_ids for architecture in architectures)
    encoder = data.encoder(TARGET, features, histories, has_source_ids)

    # Matches and tastes compare an item with the user's clicks, so a request's history can bring them up to date.
    reads_clicks = len(columns.ids) == 2 and any(part.matches or part.tastes for part in architectures)
    if reads_clicks and not columns.get(HISTORY):
        features.append(History(HISTORY, "user"))
    history_names = dict(zip((HISTORY, _SOURCE_CLICKS), history_inputs(columns), strict=True))
    input_names = {feature.name: history_names.get(feature.name, feature.name) for feature in features}

    score = _trace_scorer(chosen, encoder, features, reads_clicks)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")], autograph=False)
    def serve_examples(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        return score(from_examples(examples, columns.inputs, manifest.list_separator))

    signatures = {DEFAULT: _column_signature(score, columns.inputs, input_names), "examples": serve_examples}
    # The encoder lets any column of one row stand for all rows, so `candidates` is the same function.
    aliases = {"candidates": DEFAULT}
    if HISTORY in input_names:
        of_target = [feature for feature in features if feature.name != _SOURCE_CLICKS]
        signatures[WITH_HISTORY] = _column_signature(score, of_target, input_names)
        aliases["candidates_with_history"] = WITH_HISTORY
    if _SOURCE_CLICKS in input_names:
        signatures[WITH_HISTORIES] = _column_signature(score, features, input_names)
        aliases["candidates_with_histories"] = WITH_HISTORIES
    signatures |= {alias: signatures[original] for alias, original in aliases.items()}

    root = tf.Module()
    root.encoder = encoder
    root.weights = chosen.variables
    count_unknown = _unknown_id_counter(manifest, encoder)
    if count_unknown is not None:
        root.count_unknown = count_unknown
    tf.saved_model.save(root, folder, signatures)

    per_request_inputs = [input_names[feature.name] for feature in features if feature.token != "item"]
    definitions = _edit_definitions(folder, list(input_names.values()), list(aliases), per_request_inputs)
    _write_warm_up({name: definitions[name] for name in signatures}, folder)


def _trace_scorer(chosen: Chosen, encoder: Encoder, features: list[Feature], reads_clicks: bool) -> _Scorer:
    """Traces the encoder and the model once, so that all signatures call the same graph."""
    manifest = chosen.main.model.data.manifest
    names = score_names(manifest.task.labels)

    def score_columns(given: list[tf.Tensor]) -> tf.Tensor:
        raw = {feature.name: column for feature, column in zip(features, given, strict=True)}
        batch = encoder(raw)
        for side, name in ((TARGET, HISTORY), (SOURCE, _SOURCE_CLICKS)):
            if reads_clicks and name in raw:
                vocabulary = manifest.columns[side].ids["item"].vocabulary
                batch[REQUEST_CLICKS[side]] = encoder.listed_items(raw[name], vocabulary)
        if reads_clicks:
            batch["fresh"] = encoder.fresh_clicks(batch[REQUEST_CLICKS[TARGET]], batch)
        return chosen.in_graph(batch)

    specs = [feature.spec() for feature in features]
    traced = tf.function(score_columns, autograph=False).get_concrete_function(specs)

    def score(raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        # A signature that takes no history passes one blank, which stands for all rows.
        scores = traced([raw[feature.name] if feature.name in raw else tf.constant([""]) for feature in features])
        return dict(zip(names, tf.unstack(scores, axis=1), strict=True))

    return score


def _column_signature(
    score: _Scorer, features: list[Feature], input_names: Mapping[str, str]
) -> Callable[..., dict[str, tf.Tensor]]:
    """Returns a signature that takes each of the features as a raw column, [batch]."""
    arguments = {feature.name: argument_name(input_names[feature.name]) for feature in features}

    def serve(**given: tf.Tensor) -> dict[str, tf.Tensor]:
        return score({name: given[argument] for name, argument in arguments.items()})

    specs = {arguments[feature.name]: feature.spec(arguments[feature.name]) for feature in features}
    return tf.function(serve, autograph=False).get_concrete_function(**specs)


def _unknown_id_counter(manifest: Manifest, encoder: Encoder) -> Callable[..., dict[str, tf.Tensor]] | None:
    """Returns the function behind `Export.count_unknown`, or None if no input has a listed vocabulary of ids."""
    columns = manifest.columns[TARGET]
    features = [
        feature
        for feature in columns.inputs
        if feature.vocabulary and not feature.is_content and not manifest.vocabularies[feature.vocabulary].hashed
    ]
    if not features:
        return None

    def count_unknown(given: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        counts = {}
        for feature in features:
            is_unknown = tf.reduce_any(encoder.encode(feature, given[feature.name]) == 0, axis=1)
            # A blank counts as unknown only in the user and the item id.
            if given[feature.name].dtype == tf.string and feature not in columns.ids.values():
                is_unknown &= given[feature.name] != ""
            counts[feature.name] = tf.math.count_nonzero(is_unknown)
        return counts

    return tf.function(count_unknown, [{feature.name: feature.spec() for feature in features}], autograph=False)


def _edit_definitions(
    folder: str, input_names: list[str], candidate_signatures: list[str], per_request_inputs: list[str]
) -> Mapping[str, Any]:
    """Makes two changes to the saved SignatureDefs that `tf.saved_model.save` has no option for, and returns them.

    Inputs get their true names in place of the stand-ins of `argument_name`. In the signatures that score candidates,
    the `per_request_inputs` are declared to have one row.
    """
    path = os.path.join(folder, "saved_model.pb")
    with files.gfile.GFile(path, "rb") as file:
        saved = saved_model_pb2.SavedModel.FromString(file.read())
    definitions = saved.meta_graphs[0].signature_def
    for definition in definitions.values():
        for name in input_names:
            argument = argument_name(name)
            if argument != name and argument in definition.inputs:
                definition.inputs[name].CopyFrom(definition.inputs[argument])
                del definition.inputs[argument]
    for signature in candidate_signatures:
        inputs = definitions[signature].inputs
        for name in per_request_inputs:
            if name in inputs:
                inputs[name].tensor_shape.dim[0].size = 1
    with files.gfile.GFile(path, "wb") as file:
        file.write(saved.SerializeToString())
    files.remove(os.path.join(folder, "fingerprint.pb"))  # It is of the file as first written, and is optional.
    return definitions


def _write_warm_up(definitions: Mapping[str, Any], folder: str) -> None:
    """Writes a blank request for each signature, for TF Serving to run before it takes traffic.

    Each has one row, since a batching server fails to load a model whose warm-up is larger than its batches.
    """
    assets = os.path.join(folder, "assets.extra")
    files.gfile.makedirs(assets)
    with tf.io.TFRecordWriter(os.path.join(assets, "tf_serving_warmup_requests")) as writer:
        for name, definition in definitions.items():
            log = prediction_log_pb2.PredictionLog()
            log.predict_log.request.model_spec.signature_name = name
            for key, spec in definition.inputs.items():
                shape = [1, *(dim.size for dim in spec.tensor_shape.dim[1:])]
                dtype = tf.as_dtype(spec.dtype)
                blank = np.full(shape, "" if dtype == tf.string else 0.0)
                log.predict_log.request.inputs[key].CopyFrom(tf.make_tensor_proto(blank, dtype))
            writer.write(log.SerializeToString())
