"""Names for weights that are the same in every process, which Keras's own ("dense_3") are not."""

import collections
from typing import Any

import tensorflow as tf
import tf_keras as keras


def named_weights(layer: keras.layers.Layer, prefix: str) -> dict[str, Any]:
    """A layer's weights in their order, each under the shortest path of attributes that leads to it."""
    paths, waiting = {id(layer): prefix}, collections.deque([layer])
    while waiting:
        parent = waiting.popleft()
        for name, child in tf.train.TrackableView.children(parent).items():
            if id(child) not in paths:
                paths[id(child)] = f"{paths[id(parent)]}/{name.lstrip('_')}"
                waiting.append(child)
    return {paths[id(weight)]: weight for weight in layer.weights}
