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
from cctl_tf.features import Feature
from cctl_tf.features.columns import Columns, from_examples
from cctl_tf.features.kinds.history import HISTORY, History
from cctl_tf.serving.chosen import Chosen
from cctl_tf.spec import TARGET

DEFAULT = "serving_default"
WITH_HISTORY = "with_history"


def score_names(labels: Sequence[str]) -> list[str]:
    return ["score", *(f"score_{label}" for label in labels[1:])]


def argument_name(name: str) -> str:
    """TensorFlow takes only identifiers as the names of inputs. Other names get a stand-in, which Python callers
    see; TF Serving sees the true name."""
    if name.isascii() and name.isidentifier() and name[0] != "_" and name != "self" and not keyword.iskeyword(name):
        return name
    return f"column_{name.encode().hex()}"


def history_input(columns: Columns) -> str:
    """The input that brings a fresher history: "history", unless a column has that name."""
    name = "history"
    while columns.get(name):
        name = f"fresh_{name}"
    return name


def save(chosen: Chosen, histories: bool, folder: str) -> None:
    """Writes a SavedModel whose signatures all return each of `score_names`, [batch].

    serving_default          each raw column, [batch]
    candidates               item columns [batch], and all others [1]
    examples                 serialized tf.Example, [batch]
    with_history, candidates_with_history
                             the first two with a `history`, where the model has histories or matches
    """
    data, layouts = chosen.main.model.data, [part.model.layout for part in chosen.parts]
    manifest, columns = data.manifest, data.manifest.columns[TARGET]
    taken = [feature for feature in columns if feature.served]
    encoder = data.encoder(TARGET, taken, histories, any(one.architecture.source_ids for one in layouts))
    refreshes = any(one.architecture.matches for one in layouts) and len(columns.ids) == 2
    taken += [History(HISTORY, "user")] if refreshes and not columns.get(HISTORY) else []

    def score_columns(given: list[tf.Tensor]) -> tf.Tensor:
        raw = {feature.name: column for feature, column in zip(taken, given, strict=True)}
        batch = encoder(raw)
        if refreshes:
            batch["fresh"] = encoder.fresh_clicks(raw[HISTORY], batch)
        return chosen.in_graph(batch)

    score = tf.function(score_columns, autograph=False).get_concrete_function([feature.spec() for feature in taken])

    def from_columns(raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        scores = score([raw[feature.name] if feature.name in raw else tf.constant([""]) for feature in taken])
        return dict(zip(score_names(manifest.task.labels), tf.unstack(scores, axis=1), strict=True))

    keys = {feature.name: history_input(columns) if feature.name == HISTORY else feature.name for feature in taken}
    arguments = {name: argument_name(key) for name, key in keys.items()}

    def signature(inputs: list[Feature]) -> Callable[..., dict[str, tf.Tensor]]:
        def serve(**given: tf.Tensor) -> dict[str, tf.Tensor]:
            return from_columns({feature.name: given[arguments[feature.name]] for feature in inputs})

        specs = {arguments[feature.name]: feature.spec(arguments[feature.name]) for feature in inputs}
        return tf.function(serve, autograph=False).get_concrete_function(**specs)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")], autograph=False)
    def serve_examples(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        return from_columns(from_examples(examples, columns.inputs, manifest.list_separator))

    # The encoder lets any column of one row stand for all rows, so `candidates` is the same function.
    signatures, aliases = {DEFAULT: signature(columns.inputs), "examples": serve_examples}, {"candidates": DEFAULT}
    if HISTORY in keys:
        signatures[WITH_HISTORY], aliases["candidates_with_history"] = signature(taken), WITH_HISTORY
    signatures |= {alias: signatures[original] for alias, original in aliases.items()}
    root = tf.Module()
    root.encoder, root.weights = encoder, chosen.variables
    listed = [one for one in columns.inputs if one.vocabulary and not one.is_content]
    if ids := [one for one in listed if not manifest.vocabularies[one.vocabulary].hashed]:

        def count_unknown(given: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            counts = {}
            for feature in ids:
                is_unknown = tf.reduce_any(encoder.encode(feature, given[feature.name]) == 0, axis=1)
                if given[feature.name].dtype == tf.string and feature not in columns.ids.values():
                    is_unknown &= given[feature.name] != ""
                counts[feature.name] = tf.math.count_nonzero(is_unknown)
            return counts

        root.count_unknown = tf.function(count_unknown, [{one.name: one.spec() for one in ids}], autograph=False)
    tf.saved_model.save(root, folder, signatures)

    path = os.path.join(folder, "saved_model.pb")
    with files.gfile.GFile(path, "rb") as file:
        saved = saved_model_pb2.SavedModel.FromString(file.read())
    definitions = saved.meta_graphs[0].signature_def
    for definition in definitions.values():
        for name, argument in arguments.items():
            if argument != keys[name] and argument in definition.inputs:
                definition.inputs[keys[name]].CopyFrom(definition.inputs[argument])
                del definition.inputs[argument]
    for alias in aliases:
        for feature in taken:
            if feature.token != "item" and keys[feature.name] in definitions[alias].inputs:
                definitions[alias].inputs[keys[feature.name]].tensor_shape.dim[0].size = 1
    with files.gfile.GFile(path, "wb") as file:
        file.write(saved.SerializeToString())
    files.remove(os.path.join(folder, "fingerprint.pb"))  # It is of the file as first written, and is optional.
    _write_warm_up({name: definitions[name] for name in signatures}, folder)


def _write_warm_up(definitions: Mapping[str, Any], folder: str) -> None:
    """A request for each signature, for TF Serving to run before it takes traffic. They hold no user's data.

    Each has one row, since a batching server fails to load a model whose warm-up is larger than its batches.
    """
    files.gfile.makedirs(extra := os.path.join(folder, "assets.extra"))
    with tf.io.TFRecordWriter(os.path.join(extra, "tf_serving_warmup_requests")) as writer:
        for name, definition in definitions.items():
            log = prediction_log_pb2.PredictionLog()
            log.predict_log.request.model_spec.signature_name = name
            for key, spec in definition.inputs.items():
                shape, dtype = [1, *(dim.size for dim in spec.tensor_shape.dim[1:])], tf.as_dtype(spec.dtype)
                blank = np.full(shape, "" if dtype == tf.string else 0.0)
                log.predict_log.request.inputs[key].CopyFrom(tf.make_tensor_proto(blank, dtype))
            writer.write(log.SerializeToString())
