"""Scoring rows with each user's together, and giving them back in order."""

from unittest import mock

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from cctl_tf.dataset import by_user
from cctl_tf.features.kinds.ids import Id

USER = Id("user", "user")


def batch(users, start=0, **further):
    numbers = pa.array(range(start, start + len(users)), pa.int64())
    return pa.record_batch({USER.staged: pa.array(users, pa.string()), "number": numbers} | further)


def doubled(rows):
    numbers = rows["number"].to_numpy()
    return {"double": np.stack([numbers, numbers], axis=1)}


@given(
    st.lists(st.lists(st.sampled_from(["a", "b", "c", "", None]), max_size=6), min_size=1, max_size=6),
    st.sampled_from([1, 100, 10**6]),
)
def test_each_row_comes_back_in_order_with_its_own_result(users, window_bytes):
    starts = np.cumsum([0, *map(len, users)])
    batches = list(map(batch, users, starts))
    with mock.patch.object(by_user, "_WINDOW_BYTES", window_bytes):
        scored = list(by_user.map_by_user(doubled, batches, USER))
    assert pa.concat_batches([rows for rows, _ in scored]) == pa.concat_batches(batches)
    assert np.concatenate([result["double"] for _, result in scored]).tolist() == [[n, n] for n in range(starts[-1])]


def test_a_call_gets_few_users_and_files_with_other_columns_stay_apart():
    calls = []

    def note(rows):
        calls.append("".join(rows[USER.staged].to_pylist()))
        return doubled(rows)

    batches = [batch(["a", "b"]), batch(["b", "a"]), batch(["a", "c"], history=["x", "y"])]
    assert [len(rows) for rows, _ in by_user.map_by_user(note, batches, USER)] == [4, 2]
    assert sorted(calls) == ["aa", "ac", "bb"]
