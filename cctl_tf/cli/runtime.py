"""Starting TensorFlow, with threads that suit the machine and without its noise."""

import gc
import logging
import os
import sys

from cctl_tf.errors import Note
from cctl_tf.settings import Settings

HELD_BACK = 3  # The exit status when a model was trained but not published.
_FEW_CORES = (2, 4)
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Tracing makes very many, and few of them are garbage.


def set_up_training(*settings: Settings) -> None:
    """Chooses what TensorFlow reads as it starts, unless the environment already says."""
    # oneDNN's allocator keeps all that it has ever held, and only its bfloat16 kernels are faster on these models.
    if all(one.network.precision == "float32" for one in settings) and "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # On a few cores, training is faster with a part of the batch on each than with each op spread over all.
    names, cores = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), os.cpu_count() or 1
    if cores in _FEW_CORES and "tensorflow" not in sys.modules and not {"TF_CONFIG", *names} & os.environ.keys():
        os.environ.update(zip(names, ("1", str(cores)), strict=True))


def start_tensorflow() -> None:
    """Imports it, and keeps its million objects out of the garbage collector's way."""
    if "tensorflow" in sys.modules:
        return
    gc.disable()
    if "TF_CPP_MIN_LOG_LEVEL" not in os.environ:
        _import_quietly()
    import tensorflow  # noqa: F401

    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()


def _import_quietly() -> None:
    """Its first lines are written straight to the error stream before any setting is read, so that is closed off."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    errors = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        import tensorflow  # noqa: F401
    finally:
        os.dup2(errors, 2)
        os.close(errors)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)


def say(text: str) -> None:
    print(text, flush=True, file=sys.stderr if isinstance(text, Note) else sys.stdout)
