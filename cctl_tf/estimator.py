"""A whole run as a scikit-learn estimator. It imports scikit-learn only when scikit-learn calls it."""

import dataclasses
import io
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from cctl_tf.cli.config import load_settings
from cctl_tf.errors import UserError, nearest
from cctl_tf.io import cells, frames
from cctl_tf.runs.loading import Model, load
from cctl_tf.runs.train import train
from cctl_tf.settings import Logs
from cctl_tf.spec import fold_name

Names = str | Sequence[str]
_SETTINGS = ("positive", "method", "seed", "gin_params")  # The other parameters are fields of `Logs`.
_NO_COLUMN = "(y)"  # Stands for the label while the columns are listed


class InputError(UserError, ValueError):
    """scikit-learn's callers expect a ValueError for bad data."""


class NotFittedError(InputError, AttributeError):
    """It has the base classes of scikit-learn's own."""


@dataclasses.dataclass(eq=False)
class Classifier:
    """Predicts a label of two classes, and learns from a source too if `fit` is given one.

        classifier = Classifier(user=["user_id"], item=["item_id", "price:numeric"], shared=["user_id"])
        classifier.fit(shop, shop.click, source=feed, source_y=feed.click).predict_proba(candidates)

    `method`, `seed` and `gin_params` are as for `load_settings`, and the other parameters as for `Logs`. `positive` is
    the class that is a click: by default 1, True or "yes", and of other words the rarer. A pickle holds the export,
    and none of the training rows.

    Attributes:
        classes_, positive_: The two classes in order, and the one whose probability the export gives.
        model_: The loaded export.
        run_: What `train` returned. Its folder is temporary, and lasts as long as this or `model_` does.
    """

    user: Names = ""
    item: Names = ""
    context: Names = ""
    shared: Names = ""
    time: str = ""
    group: str = ""
    training_only: Names = ""
    list_separator: str = ""
    negative_rate: float = 1.0
    source_names: Names | Mapping[str, str] = ""
    source_column: str = ""
    source_events: bool = False
    positive: Any = None
    method: str | None = None
    seed: int = 0
    gin_params: str | Sequence[str] | None = None

    _estimator_type = "classifier"  # Read by scikit-learn before 1.6

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def set_params(self, **params: Any) -> Self:
        for name, value in params.items():
            if name not in self.get_params():
                raise InputError(f"Classifier has no parameter {name!r}; {nearest(name, self.get_params())}")
            setattr(self, name, value)
        return self

    def __repr__(self) -> str:
        changed = (
            field.name for field in dataclasses.fields(self) if repr(getattr(self, field.name)) != repr(field.default)
        )
        return f"Classifier({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags  # Only scikit-learn calls this.

        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags(multi_class=False),
            input_tags=InputTags(allow_nan=True, categorical=True, string=True),
        )

    def get_metadata_routing(self) -> Any:
        """Where scikit-learn routes metadata, `fit` asks for all that it takes."""
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner=type(self).__name__)
        for name in ("source", "source_y", "sample_weight"):
            request.fit.add_request(param=name, alias=True)
        return request

    def fit(self, X: Any, y: Any, source: Any = None, source_y: Any = None, sample_weight: Any = None) -> Self:
        """Does a whole `train`, which holds some of the rows out and counts them in at the end.

        Args:
            X: The target's rows, as a frame; or as a 2-D array, whose columns are named by their indexes.
            source, source_y: The source's rows and labels; or a list or a dict of several, in both. With no source the
                method is target_only. Under `source_events` there are no labels.
            sample_weight: The weight of each row of X.
        """
        classes = np.unique(_vector(y, "y"))
        if len(classes) != 2:
            raise InputError(f"y must have two classes, and has {len(classes)}")
        positive = _positive_class(_vector(y, "y"), self.positive)
        if (source_y is None) != (source is None or self.source_events):
            raise InputError("source and source_y go together, except that under source_events there is no source_y")
        flags: dict[str, Any] = {
            name: "" if value is None else value for name, value in self.get_params().items() if name not in _SETTINGS
        }
        wanted = Logs(target="X", source="source", label=_NO_COLUMN, **flags).wanted_names()
        label = _unused_name("label", wanted)
        weight = "" if sample_weight is None else _unused_name("weight", wanted)

        def labelled(rows: Any, labels: Any, name: str, labels_name: str) -> pa.Table:
            table = frames.to_table(_as_frame(rows), name, wanted)
            table = table.drop_columns(
                [column for column in table.column_names if fold_name(column) in (label, weight)]
            )
            if labels is None:
                return table
            labels = _vector(labels, labels_name, len(table))
            if strange := set(np.unique(labels).tolist()) - set(classes.tolist()):
                raise InputError(f"{labels_name} has the class {strange.pop()!r}, and y has only {classes.tolist()}")
            return table.append_column(label, pa.array(labels == positive))

        target = labelled(X, y, "X", "y")
        if weight:
            target = target.append_column(weight, pa.array(_vector(sample_weight, "sample_weight", len(target))))
        sources = {name: labelled(*pair, name, "source_y") for name, pair in _sources(source, source_y).items()}
        logs = Logs(source=sources or "", target=target, label=label, weight=weight, **flags)
        method = self.method or ("cctl" if sources else "target_only")
        gin_params = [self.gin_params] if isinstance(self.gin_params, str) else self.gin_params
        settings = load_settings(method, gin_params=gin_params or (), seed=self.seed)

        folder = _Scratch()
        self.run_ = train(logs, os.path.join(folder.path, "run"), settings)
        self.model_ = load(self.run_)
        self.classes_ = classes
        self.positive_ = positive
        folder.keep_for(self.run_, self.model_)
        return self

    def _model(self) -> Model:
        if not hasattr(self, "model_"):
            raise NotFittedError("this Classifier is not fitted yet; call fit first")
        return self.model_

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, [rows, 2]."""
        scores = self._model().predict(_as_frame(X)).astype(float)
        return np.where(self.classes_ == self.positive_, scores[:, None], 1 - scores[:, None])

    def predict(self, X: Any) -> np.ndarray:
        """The likelier class of each row. Where clicks are rare, that is nearly always the first."""
        likelier = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likelier]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, as for any classifier. For clicks, give `scoring="roc_auc"` or `"neg_log_loss"` instead."""
        return float(np.average(self.predict(X) == _vector(y, "y"), weights=sample_weight))

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("run_", "model_")}
        if hasattr(self, "model_"):
            with tempfile.TemporaryDirectory(prefix="cctl-tf-") as scratch:
                archive = shutil.make_archive(os.path.join(scratch, "export"), "zip", self.model_.folder)
                with open(archive, "rb") as file:
                    state["export"] = file.read()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name != "export"})
        if "export" in state:
            folder = _Scratch()
            export = os.path.join(folder.path, "unpickled")
            zipfile.ZipFile(io.BytesIO(state["export"])).extractall(export)
            self.model_ = load(export)
            folder.keep_for(self.model_)


class _Scratch:
    """A folder that is deleted with this object. A `TemporaryDirectory` would warn of that."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="cctl-tf-")
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def keep_for(self, *owners: object) -> None:
        """Keeps it until all of these are gone, and out of their pickles."""
        for owner in owners:
            weakref.finalize(owner, id, self)


def _positive_class(labels: np.ndarray, given: Any) -> Any:
    classes, counts = np.unique(labels, return_counts=True)
    if given is not None:
        if given not in classes.tolist():
            raise InputError(f"positive is {given!r}, and y has only {classes.tolist()}")
        return given
    if not isinstance(classes[0], str):
        return classes[1]
    affirmative = [name for name in classes if fold_name(name) in ("1", *cells.TRUE_WORDS)]
    return affirmative[0] if affirmative else classes[counts.argmin()]


def _as_frame(rows: Any) -> Any:
    if isinstance(rows, list) and rows and all(isinstance(row, list | tuple) for row in rows):
        rows = np.array(rows, object)
    if isinstance(rows, np.ndarray) and rows.ndim == 2:
        return {str(index): column for index, column in enumerate(rows.T)}
    return rows


def _vector(values: Any, name: str, rows: int | None = None) -> np.ndarray:
    vector = np.asarray(values)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1 or rows not in (None, len(vector)):
        raise InputError(f"{name} must have one value for each row, and has the shape {vector.shape}")
    if pa.array(vector, from_pandas=True).null_count:
        raise InputError(f"{name} has missing values")
    return vector


def _unused_name(name: str, taken: Sequence[str]) -> str:
    while name in map(fold_name, taken):
        name = f"the_{name}"
    return name


def _sources(source: Any, source_y: Any) -> dict[str, tuple[Any, Any]]:
    """Each source's rows and labels, by its name."""
    if source is None:
        return {}
    several = source.values() if isinstance(source, Mapping) else source if isinstance(source, list | tuple) else []
    if not several or any(len(getattr(rows, "shape", ())) != 2 for rows in several):
        return {"source": (source, source_y)}
    keys = list(source) if isinstance(source, Mapping) else range(len(source))
    try:
        pairs = {key: (source[key], None if source_y is None else source_y[key]) for key in keys}
    except (KeyError, IndexError, TypeError) as error:
        raise InputError(
            "source_y must have the labels of each source, under the same keys or in the same order"
        ) from error
    return {key if isinstance(key, str) else f"source{key + 1}": pair for key, pair in pairs.items()}
