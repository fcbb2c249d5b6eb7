"""Starting TensorFlow, with threads that suit the machine and without its noise."""

import gc
import logging
import os
import sys

from cctl_tf.errors import Note
from cctl_tf.settings import Settings

HELD_BACK = 3  # The exit status when a model was trained but not published.
# With this many cores, training is faster with a part of the batch on each than with each op spread over all.
_FEW_CORES = (2, 4)
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Tracing makes very many, and few of them are garbage.
# Any of these in the environment means that the user has chosen the threads, or runs a cluster.
_THREAD_VARIABLES = ("TF_CONFIG", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")
_FATAL_ONLY = "3"  # The level of TF_CPP_MIN_LOG_LEVEL that hides information, warnings and errors.
_STDERR = 2  # Its file descriptor, which C++ code writes to without going through `sys.stderr`.


def set_up_training(*settings: Settings) -> None:
    """Sets the environment variables that TensorFlow reads as it starts, unless the user has set them."""
    if "tensorflow" in sys.modules:
        return
    # oneDNN's allocator keeps all that it has ever held, and only its bfloat16 kernels are faster on these models.
    if all(run_settings.network.precision == "float32" for run_settings in settings):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    cores = os.cpu_count() or 1
    if cores in _FEW_CORES and not any(name in os.environ for name in _THREAD_VARIABLES):
        os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
        os.environ["TF_NUM_INTEROP_THREADS"] = str(cores)


def start_tensorflow() -> None:
    """Imports TensorFlow, and freezes the objects that this makes so that the garbage collector never scans them."""
    if "tensorflow" in sys.modules:
        return
    gc.disable()
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # Otherwise it would import Keras 3 too, for nothing.
    if "TF_CPP_MIN_LOG_LEVEL" not in os.environ:
        _import_quietly()
    import tensorflow  # noqa: F401

    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()


def _import_quietly() -> None:
    """Imports TensorFlow with the error stream sent to the null device.

    It writes its first log lines there before it has read any setting, so no log level can hide them.
    """
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = _FATAL_ONLY
    saved_stderr = os.dup(_STDERR)
    try:
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), _STDERR)
        import tensorflow  # noqa: F401
    finally:
        os.dup2(saved_stderr, _STDERR)
        os.close(saved_stderr)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)


def say(text: str) -> None:
    """Prints a result to standard output, or a `Note` to the error stream."""
    print(text, flush=True, file=sys.stderr if isinstance(text, Note) else sys.stdout)
