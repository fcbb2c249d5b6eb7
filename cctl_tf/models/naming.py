"""Names for weights that are the same in every process, which Keras's own ("dense_3") are not."""

import collections
from typing import Any

import tensorflow as tf
import tf_keras as keras


def named_weights(layer: keras.layers.Layer, prefix: str) -> dict[str, Any]:
    """Returns a layer's weights in their order, each named by the shortest path of attributes that leads to it.

    The paths come from a breadth-first search of the objects that TensorFlow tracks. Checkpoints store weights under
    these names, so renaming an attribute on the way to a weight makes older checkpoints unreadable.
    """
    paths = {id(layer): prefix}
    waiting = collections.deque([layer])
    while waiting:
        parent = waiting.popleft()
        for name, child in tf.train.TrackableView.children(parent).items():
            if id(child) not in paths:
                paths[id(child)] = f"{paths[id(parent)]}/{name.lstrip('_')}"
                waiting.append(child)
    return {paths[id(weight)]: weight for weight in layer.weights}
