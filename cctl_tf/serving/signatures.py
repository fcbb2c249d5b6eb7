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
from cctl_tf.features.columns import Columns, from_examples
from cctl_tf.features.encoder import Encoder
from cctl_tf.features.kinds.history import HISTORY
from cctl_tf.serving import retrieval
from cctl_tf.serving.contents import Contents
from cctl_tf.serving.retrieval import Catalogue
from cctl_tf.serving.traced import SOURCE_CLICKS, Traced
from cctl_tf.spec import TARGET

DEFAULT = "serving_default"
WITH_HISTORY = "with_history"
WITH_HISTORIES = "with_histories"
TOP_K = "top_k"
_K = " k"  # The name of the input that says how long a top list is, among the features' names

# A function from raw columns, by name, to a signature's outputs
_Function = Callable[[Mapping[str, tf.Tensor]], dict[str, tf.Tensor]]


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


def save(contents: Contents, folder: str) -> None:
    """Writes a SavedModel. These signatures return each of `score_names`, [batch]:

    serving_default          each raw column, [batch]
    candidates               item columns [batch], and all others [1]
    examples                 serialized tf.Example, [batch]
    with_history, candidates_with_history
                             the first two with a `history`, where the model has histories, matches or tastes
    with_histories, candidates_with_histories
                             those with a `source_history` too, where its tastes count the sources' clicks

    Where the data has a catalogue, `top_k`, `top_k_with_history` and `top_k_with_histories` take `k` in place of the
    item columns, and return the "item" ids and their scores, [batch, k].
    """
    manifest = contents.manifest
    columns = manifest.columns[TARGET]
    traced = contents.traced
    renamed = dict(zip((HISTORY, SOURCE_CLICKS), history_inputs(columns), strict=True))
    input_names = {feature.name: renamed.get(feature.name, feature.name) for feature in traced.features}
    input_names[_K] = "k"
    while columns.get(input_names[_K]):
        input_names[_K] = f"top_{input_names[_K]}"
    specs = {feature.name: feature.spec() for feature in traced.features} | {_K: tf.TensorSpec([None], tf.int32)}
    lists = [name for name in (HISTORY, SOURCE_CLICKS) if name in specs]

    def signatures_of(function: _Function, inputs: list[str], names: Sequence[str]) -> dict[str, Any]:
        """One that takes the `inputs`, and one more for each list of clicks."""
        return {
            name: _signature(function, {key: specs[key] for key in inputs + lists[:count]}, input_names)
            for count, name in enumerate(names[: 1 + len(lists)])
        }

    def score(raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return dict(zip(score_names(manifest.task.labels), tf.unstack(traced.score(raw), axis=1), strict=True))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")], autograph=False)
    def serve_examples(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        return score(from_examples(examples, columns.inputs, manifest.list_separator))

    signatures = signatures_of(
        score, [feature.name for feature in columns.inputs], (DEFAULT, WITH_HISTORY, WITH_HISTORIES)
    )
    # The encoder lets any column of one row stand for all rows, so `candidates` is the same function.
    aliases = {"candidates" if name == DEFAULT else f"candidates_{name}": name for name in signatures}
    signatures |= {alias: signatures[original] for alias, original in aliases.items()}
    signatures["examples"] = serve_examples

    root = contents.root
    root.retrieval = traced.functions
    count_unknown = _unknown_id_counter(manifest, traced.encoder)
    if count_unknown is not None:
        root.count_unknown = count_unknown
    of_users = [feature for feature in columns.inputs if feature.token != "item"]
    if items := contents.catalogue:
        top = _trace_top(
            traced, items, manifest, {key: specs[key] for key in [*(f.name for f in of_users), *lists, _K]}
        )
        names = (TOP_K, f"{TOP_K}_{WITH_HISTORY}", f"{TOP_K}_{WITH_HISTORIES}")
        signatures |= signatures_of(top, [*(feature.name for feature in of_users), _K], names)
    tf.saved_model.save(root, folder, signatures)

    per_request_inputs = [input_names[feature.name] for feature in traced.features if feature.token != "item"]
    definitions = _edit_definitions(folder, list(input_names.values()), list(aliases), per_request_inputs)
    _write_warm_up({name: definitions[name] for name in signatures}, folder)


def _trace_top(traced: Traced, items: Catalogue, manifest: Manifest, specs: Mapping[str, tf.TensorSpec]) -> _Function:
    def top(given: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        users = dict(zip(specs, given, strict=True))
        k = users.pop(_K)
        best = retrieval.best(traced.scorer, items, users, tf.maximum(tf.reduce_max(k), 0))
        ids = tf.gather(items.columns[manifest.columns[TARGET].id_names["item"]], tf.maximum(best.rows, 0))
        names = score_names(manifest.task.labels)
        scores = dict(zip(names, tf.unstack(best.scores, len(names), axis=2), strict=True))
        return {"item": tf.where(best.rows >= 0, ids, ""), **scores}

    function = tf.function(top, autograph=False).get_concrete_function(list(specs.values()))
    return lambda raw: function([raw.get(name, tf.constant([""])) for name in specs])


def _signature(function: _Function, specs: Mapping[str, tf.TensorSpec], input_names: Mapping[str, str]) -> Any:
    """A signature that takes each of some raw columns under its name among the `input_names`."""
    arguments = {name: argument_name(input_names[name]) for name in specs}

    def serve(**given: tf.Tensor) -> dict[str, tf.Tensor]:
        return function({name: given[argument] for name, argument in arguments.items()})

    named = {arguments[name]: tf.TensorSpec.from_spec(spec, arguments[name]) for name, spec in specs.items()}
    return tf.function(serve, autograph=False).get_concrete_function(**named)


def _unknown_id_counter(manifest: Manifest, encoder: Encoder) -> Callable[..., dict[str, tf.Tensor]] | None:
    """Returns the function behind `Export.count_ids`, or None if no input has a listed vocabulary of ids."""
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
                blank = np.full(shape, "" if dtype == tf.string else int(dtype.is_integer), dtype.as_numpy_dtype)
                log.predict_log.request.inputs[key].CopyFrom(tf.make_tensor_proto(blank, dtype))
            writer.write(log.SerializeToString())
