"""TensorFlow Recommenders, imported only once a network is built, because it needs `tf.keras` to be Keras 2."""

import os
from typing import Any

import tensorflow as tf

from cctl_tf.errors import UserError


def load() -> Any:
    """Returns the module. TensorFlow settles what `tf.keras` is when that is first used."""
    was_unset = "TF_USE_LEGACY_KERAS" not in os.environ
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
    if not tf.keras.layers.Layer.__module__.startswith("tf_keras."):
        if was_unset:
            del os.environ["TF_USE_LEGACY_KERAS"]
        raise UserError(
            "this needs tf.keras to be Keras 2, and it is Keras 3 in this process. Set TF_USE_LEGACY_KERAS=1 before "
            "tf.keras is first used, or run the cctl-tf command. Loading and scoring work with either"
        )
    import tensorflow_recommenders

    return tensorflow_recommenders
