"""A chain of nightly runs survives bad nights, and never publishes a ruined model."""

import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import as_flags, coin_flips, command, quick, write_logs

import cctl_tf
from cctl_tf import UserError
from cctl_tf.settings import Preparation

pytestmark = pytest.mark.slow

POOLED, TARGET_ONLY = quick("pooled"), quick("target_only")


def log(day, seed=0, signal=1.2):
    return coin_flips(4000, 10 * day + seed, day=day, days=1, users=300, signal=signal).assign(page="home")


def night(folder, day, settings=POOLED, frames=None, context="page", **options):
    logs = write_logs(
        folder / f"logs{day}",
        {"target": log(day), "source": log(day, 1)} | (frames or {}),
        time="time",
        context=context,
    )
    return cctl_tf.train(logs, folder / "runs" / str(day), settings, export_dir=folder / "served", **options)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """The first night, whose source has a row from next year."""
    folder = tmp_path_factory.mktemp("first")
    night(folder, 1, frames={"source": pd.concat([log(1, 1), log(365)[:1]])}, refit=True)
    return folder


@pytest.fixture
def folder(first, tmp_path):
    return shutil.copytree(first, tmp_path / "copy")


def spoil_newest(rows):
    newest = rows.time > rows.time.quantile(0.9)
    return rows.assign(click=rows.click.where(~newest, 1 - rows.click))


@pytest.mark.parametrize(
    ("target", "context", "message"),
    [
        (log(2, signal=0), "page", "on its own validation rows"),
        (spoil_newest(log(2)), "page", "On the test rows"),
        (log(2).assign(click=lambda rows: rows.click * (rows.index % 6 == 0)), "page", "clicks where there are"),
        (log(2), "", "cannot be compared"),
        (log(2).assign(device="phone"), "page,device", "needs the input 'device'"),
        (log(2, signal=0).assign(device="phone"), "page,device", "on its own validation rows"),
    ],
)
def test_a_suspect_night_is_held_back(folder, target, context, message):
    found = night(folder, 2, TARGET_ONLY, {"target": target}, context)
    assert found["published"] is None and message in found["note"] and not (folder / "served" / "2").exists()


def test_the_chain_passes_over_a_spoiled_and_a_failed_night_and_needs_no_source_rows(folder, capsys):
    runs, said = folder / "runs", []
    logs = write_logs(folder / "logs2", {"target": log(2, signal=0), "source": log(2, 1)}, time="time", context="page")
    flags = ["--method=pooled", "--gin_param=Network.units=[8]", f"--export_dir={folder}/served"]
    assert command("train", *as_flags(logs), *flags, f"--warm_start={runs}/1", f"--output_dir={runs}/2") == 3
    assert "NOT published" in capsys.readouterr().out
    with pytest.raises(UserError, match="no column 'click'"):
        night(folder, 3, frames={"target": log(3).drop(columns="click")}, warm_start=runs / "2")
    found = night(folder, 4, frames={"source": log(4)[:0]}, warm_start=runs / "3", refit=True, say=said.append)
    assert found["published"].endswith("2") and found["valid_auc"] > 0.7 and "before its refit" in found["note"]
    assert said[0].endswith(f"goes on from {runs / '1'}.")
    assert night(folder, 5, warm_start=runs)["published"].endswith("3")


def test_rolling_back_needs_only_the_published_versions(folder):
    shutil.rmtree(folder / "runs")
    served = folder / "served"
    assert command("export", f"--model={served}/1", f"--export_dir={served}") == 0
    assert (served / "2" / "saved_model.pb").read_bytes() == (served / "1" / "saved_model.pb").read_bytes()


@pytest.mark.parametrize("kept_rows", [0, 900, 10_000])
def test_a_growing_folder_is_learnt_once_whatever_hashes_the_earlier_run_stored(tmp_path, kept_rows):
    def prepare(name, earlier=None):
        logs = cctl_tf.Logs(target=f"{tmp_path}/t*.csv", label="click", user="user", item="item")
        return cctl_tf.prepare(logs, tmp_path / name, Preparation(kept_rows=kept_rows), earlier)

    rows, earlier, trained = coin_flips(3000, 0, users=10**6), None, 0
    for day in range(3):
        rows[1000 * day : 1000 * (day + 1)].to_csv(tmp_path / f"t{day}.csv", index=False)
        earlier = prepare(f"data{day}", earlier)
        trained = earlier.manifest.splits["target"].rows + (0 if earlier.manifest.recounts else trained)
        assert earlier.manifest.kept_rows.get("target", 0) <= kept_rows * 1.1
        stored = pq.read_table(path := earlier.held_out_path("valid"))
        pq.write_table(stored.drop_columns("key").append_column("key", pa.array([1] * len(stored), pa.uint64())), path)
    assert trained + sum(earlier.manifest.splits[split].rows for split in ("valid", "test")) == 3000
    with pytest.raises(UserError, match="already learnt these same files"):
        prepare("again", earlier)
    rows[:500].to_csv(tmp_path / "t9.csv", index=False)
    with pytest.raises(UserError, match=r"already learnt about \d+% of these rows"):
        prepare("copied", earlier)
