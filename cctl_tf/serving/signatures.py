"""The serving signatures, and writing them as a SavedModel."""

import keyword
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from cctl_tf import files
from cctl_tf.data.decoding import decode
from cctl_tf.data.encoding import raw_spec
from cctl_tf.data.manifest import HISTORY, Field, Manifest
from cctl_tf.evaluation.calibration import Calibration
from cctl_tf.schema import TARGET
from cctl_tf.serving.models import Trained

DEFAULT = "serving_default"
SCORE = "score"


def argument_name(name: str) -> str:
    """TensorFlow takes only identifiers as the names of inputs. Other names get a stand-in, which Python callers
    see; TF Serving sees the true name."""
    if name.isascii() and name.isidentifier() and name[0] != "_" and name != "self" and not keyword.iskeyword(name):
        return name
    return f"column_{name.encode().hex()}"


def history_input(manifest: Manifest) -> str:
    """The input that brings a fresher history: "history", unless a column has that name."""
    name = "history"
    while manifest.field(TARGET, name):
        name = f"fresh_{name}"
    return name


def save(model: Trained, calibration: Calibration, histories: bool, folder: str) -> None:
    """Writes a SavedModel whose signatures all return `score`, [batch].

    serving_default          each raw column, [batch]
    candidates               item columns [batch], and all others [1]
    examples                 serialized tf.Example, [batch]
    with_history, candidates_with_history
                             the first two with a `history`, where the model derives histories
    """
    manifest = model.data.manifest
    encoder = model.data.encoder(TARGET, histories=histories, serving=True, with_source=model.layout.with_source)
    fields, history = manifest.inputs(TARGET), manifest.field(TARGET, HISTORY)
    taken = fields + [history] * bool(history)

    @tf.function(input_signature=[[raw_spec(field) for field in taken if field]], autograph=False)
    def score(columns: list[tf.Tensor]) -> tf.Tensor:
        logits = model.function(
            encoder({field.name: column for field, column in zip(taken, columns, strict=True) if field})
        )
        return tf.sigmoid(calibration.slope * logits + calibration.intercept)

    def from_columns(raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return {SCORE: score([raw.get(field.name, tf.constant([""])) for field in taken if field])}

    keys = {field.name: field.name for field in fields} | {HISTORY: history_input(manifest)}
    arguments = {name: argument_name(key) for name, key in keys.items()}

    def signature(inputs: list[Field]) -> Callable[..., dict[str, tf.Tensor]]:
        def serve(**given: tf.Tensor) -> dict[str, tf.Tensor]:
            return from_columns({field.name: given[arguments[field.name]] for field in inputs})

        specs = {arguments[field.name]: raw_spec(field, arguments[field.name]) for field in inputs}
        return tf.function(serve, autograph=False).get_concrete_function(**specs)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")], autograph=False)
    def from_examples(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        return from_columns(decode(examples, fields, manifest.list_separator))

    # The encoder lets any column of one row stand for all rows, so `candidates` is the same function.
    signatures = {DEFAULT: signature(fields), "examples": from_examples}
    aliases = {"candidates": DEFAULT}
    if history:
        signatures["with_history"] = signature([*fields, history])
        aliases["candidates_with_history"] = "with_history"
    signatures |= {alias: signatures[original] for alias, original in aliases.items()}
    root = tf.Module()
    root.encoder, root.weights = encoder, model.variables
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
        for field in taken:
            if field and field.token != "item" and keys[field.name] in definitions[alias].inputs:
                definitions[alias].inputs[keys[field.name]].tensor_shape.dim[0].size = 1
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
