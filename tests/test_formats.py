"""What an earlier release stored still opens.

format-1.tar.gz is a refitted run on simulated logs, with those logs and the scores and weights that it gave them.
format-1-other.tar.gz has the other kinds of column, a source in two files, and a run that was interrupted.
format-2.tar.gz has a refitted run with two labels and a text, a run that exported its control, and a prepared stream.
format-2-stream.tar.gz has a streamed run that was killed in its first window, and its logs.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, column, command, read_csv, write_csv

import cctl_tf
from cctl_tf.dataset.prepared import Prepared

pytestmark = pytest.mark.slow

both_formats = pytest.mark.parametrize("stored", ["format-1", "format-2"], indirect=True)


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch, request):
    with tarfile.open(ROOT / f"tests/{getattr(request, 'param', 'format-1')}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("stored", ["format-1", "format-1-other", "format-2"], indirect=True)
def test_the_export_and_one_made_anew_from_the_checkpoints_give_the_stored_scores():
    for export in ("run/export/1", cctl_tf.export("run")["export"]):
        cctl_tf.predict(export, "target.csv", "now.csv")
        np.testing.assert_allclose(column("now.csv", "score"), column("scores.csv", "score"), atol=1e-5)


@both_formats
def test_the_selector_gives_the_stored_weights():
    cctl_tf.weights("run", "source.csv", "now.csv")
    np.testing.assert_allclose(column("now.csv", "weight"), column("weights.csv", "weight"), atol=1e-4)


@both_formats
def test_its_command_finds_the_run_finished(capsys):
    assert command("train", "--gin_file=run/config.gin", "--refit", "--output_dir=run") == 0
    assert "already finished" in capsys.readouterr().out


@both_formats
def test_a_warm_start_goes_on_from_it(tmp_path):
    for name in ("source.csv", "target.csv"):
        write_csv(name, [row | {"time": int(row["time"]) + 10**7} for row in read_csv(name)])
    # Its flags alone: the settings that shape the model come from the run.
    flags = [line for line in (tmp_path / "run/config.gin").read_text().splitlines() if line.startswith("Logs.")]
    (tmp_path / "logs.gin").write_text("\n".join(flags))
    assert command("train", "--gin_file=logs.gin", "--warm_start=run", "--output_dir=next") == 0
    assert json.loads((tmp_path / "next/metrics.json").read_text())["test_auc"] > 0.6


@both_formats
def test_its_prepared_data_trains():
    settings = cctl_tf.load_settings("target_only", gin_params=["Schedule.passes=1"])
    assert cctl_tf.train("run/data", "next", settings)["train_rows"] >= 480


def test_prepared_data_that_says_how_its_files_were_identified_opens():
    cctl_tf.prepare(cctl_tf.Logs(target="target.csv", source="source.csv", label="click", item="item_id"), "data")
    manifest = Prepared("data").manifest
    path = Path("data/manifest.json")
    stored = json.loads(path.read_text())
    stored["origin"]["by_url"] = True
    path.write_text(json.dumps(stored))
    assert Prepared("data").manifest == manifest


@pytest.mark.parametrize("name", ["run.json", "data/manifest.json", "checkpoints/model/progress.json"])
def test_a_newer_format_is_refused(name, tmp_path):
    path = tmp_path / "run" / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(cctl_tf.UserError, match="99"):
        cctl_tf.weights("run", "source.csv", "now.csv")


@pytest.mark.parametrize("stored", ["format-1-other"], indirect=True)
def test_a_warm_start_skips_the_files_that_it_learnt(capsys):
    write_csv("target.csv", [row | {"item_id": f"new{n % 9}"} for n, row in enumerate(read_csv("target.csv"))])
    write_csv("source-3.csv", read_csv("source-2.csv")[:99])
    assert command("train", "--gin_file=run/config.gin", "--warm_start=run", "--output_dir=next") == 0
    assert "2 of the files were learnt" in capsys.readouterr().err


@pytest.mark.parametrize("stored", ["format-1-other"], indirect=True)
def test_an_interrupted_run_resumes(tmp_path):
    assert command("train", "--gin_file=unfinished/config.gin", "--output_dir=unfinished") == 0
    assert json.loads((tmp_path / "unfinished/metrics.json").read_text())["resumed_from_step"] > 0


@pytest.mark.parametrize("stored", ["format-2"], indirect=True)
def test_a_run_that_chose_its_control_exports_it_again():
    cctl_tf.predict(cctl_tf.export("control")["export"], "source.csv", "now.csv")
    np.testing.assert_allclose(column("now.csv", "score"), column("control-scores.csv", "score"), atol=1e-5)


@pytest.mark.parametrize("stored", ["format-2"], indirect=True)
def test_a_prepared_stream_trains():
    settings = cctl_tf.load_settings("pooled", gin_params=["Schedule.passes=1", "Preparation.hash_buckets=1000"])
    cctl_tf.train("stream", "next", settings)
    counted = tf.train.load_variable("next/checkpoints/model/statistics", "sums/0/0/0")[:, 0].sum()
    assert counted == 400  # Its files also hold 20 repeats of validation rows.


@pytest.mark.parametrize("stored", ["format-2-stream"], indirect=True)
def test_an_interrupted_stream_resumes_with_all_its_rows_counted(tmp_path):
    assert command("train", "--gin_file=unfinished/config.gin", "--output_dir=unfinished") == 0
    found = json.loads((tmp_path / "unfinished/metrics.json").read_text())
    assert found["resumed_from_step"] > 0 and found["valid_auc"] > 0.7
    assert tf.train.load_variable("unfinished/checkpoints/model/statistics", "sums/0/0/0")[:, 0].sum() > 590


@both_formats
def test_a_new_run_is_checked_against_its_export():
    assert command("export", "--model=run/export/1", "--export_dir=served") == 0
    assert command("train", "--gin_file=run/config.gin", "--seed=1", "--output_dir=next", "--export_dir=served") in (
        0,
        3,
    )
    assert "on this run's validation rows" in json.loads(Path("next/metrics.json").read_text())["note"]
