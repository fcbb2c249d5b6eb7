"""Other ways to train the reference workload, fed from memory: `peers.py NAME IDS` prints rows a second."""

import itertools
import os
import sys
import time
from collections.abc import Callable

import numpy as np
from common import reference_rows

BATCH, SIZE, UNITS = 2048, 16, (256, 128, 64)
_SECONDS = 6


def rate(step: Callable[[int], object]) -> float:
    """After a few calls to warm up."""
    for call in range(3):
        step(call)
    start = time.perf_counter()
    for call in itertools.count(1):
        step(call + 2)
        if (spent := time.perf_counter() - start) > _SECONDS:
            return call * BATCH / spent
    raise AssertionError


def tuned_pytorch(ids: np.ndarray, label: np.ndarray, sizes: list[int]) -> float:
    """One sparse table under Adagrad, and fused Adam for the MLP."""
    import torch

    rows = torch.from_numpy(ids + np.cumsum([0, *sizes[:-1]])).split(BATCH)
    labels = torch.from_numpy(label).split(BATCH)
    table = torch.nn.Embedding(sum(sizes), SIZE, sparse=True)
    torch.nn.init.normal_(table.weight, std=0.03)
    widths = itertools.pairwise([len(sizes) * SIZE, *UNITS])
    hidden = [layer for pair in widths for layer in (torch.nn.Linear(*pair), torch.nn.ReLU(inplace=True))]
    mlp = torch.nn.Sequential(*hidden, torch.nn.Linear(UNITS[-1], 1))
    optimizers = torch.optim.Adagrad(table.parameters(), 0.05), torch.optim.Adam(mlp.parameters(), fused=True)
    torch.sparse.check_sparse_tensor_invariants.disable()

    def step(call: int) -> None:
        logits = mlp(table(rows[call % len(rows)]).flatten(1))[:, 0]
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[call % len(rows)]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return rate(step)


def torch_rechub(ids: np.ndarray, label: np.ndarray, sizes: list[int]) -> float:
    """Its embedding and MLP layers, under Adam."""
    import torch
    from torch_rechub.basic.features import SparseFeature
    from torch_rechub.basic.layers import MLP, EmbeddingLayer

    features = [SparseFeature(f"f{n}", size, SIZE) for n, size in enumerate(sizes)]
    tables, mlp = EmbeddingLayer(features), MLP(len(sizes) * SIZE, dims=list(UNITS))
    optimizer = torch.optim.Adam([*tables.parameters(), *mlp.parameters()])
    rows, labels = torch.from_numpy(ids).split(BATCH), torch.from_numpy(label).split(BATCH)

    def step(call: int) -> None:
        columns = {feature.name: rows[call % len(rows)][:, n] for n, feature in enumerate(features)}
        logits = mlp(tables(columns, features, squeeze_dim=True))[:, 0]
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[call % len(rows)]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return rate(step)


def keras_fit(ids: np.ndarray, label: np.ndarray, sizes: list[int]) -> float:
    """Keras 3 on TensorFlow: an Embedding for each column, under Adam."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import keras

    inputs = keras.Input([len(sizes)], dtype="int64")
    hidden = keras.layers.Concatenate()(
        [keras.layers.Embedding(size, SIZE)(inputs[:, n]) for n, size in enumerate(sizes)]
    )
    for units in UNITS:
        hidden = keras.layers.Dense(units, "relu")(hidden)
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    ticks: list[float] = []

    def tick(*_: object, **__: object) -> None:
        ticks.append(time.perf_counter())
        model.stop_training = len(ticks) > 3 and ticks[-1] - ticks[2] > _SECONDS

    model.fit(
        ids, label, BATCH, epochs=9, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=tick)]
    )
    return (len(ticks) - 3) * BATCH / (ticks[-1] - ticks[2])


PEERS = {"tuned PyTorch": tuned_pytorch, "Keras 3 fit": keras_fit, "torch-rechub": torch_rechub}

if __name__ == "__main__":
    name, count = sys.argv[1], int(sys.argv[2])
    columns = reference_rows(1000 * BATCH, count, 0)
    clicks = columns.pop("click").astype(np.float32)
    print(PEERS[name](np.stack(list(columns.values()), axis=1).astype(np.int64), clicks, [count] * 2 + [1000] * 8))
