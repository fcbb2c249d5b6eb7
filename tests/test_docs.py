"""The manual's commands run, and its reference is whole."""

import dataclasses
import re
import shlex
import shutil

import numpy as np
import pytest
from helpers import ROOT, column

from cctl_tf import Logs, Reading, Settings
from cctl_tf.cli import main
from cctl_tf.settings import bindings

pytestmark = pytest.mark.slow


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def commands(page, language):
    lines = "".join(blocks(page, language)).replace("\\\n", "").splitlines()
    return [shlex.split(line) for line in lines if line.startswith("cctl-tf")]


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("page", "scores"),
    [
        ("README.md", "run/scores.csv"),
        pytest.param("docs/tutorial.md", "runs/scores.csv", marks=pytest.mark.exhaustive),
    ],
)
def test_commands_run(page, scores, capsys):
    for command in commands(page, "bash"):
        assert main.main(main.parse(command)) == 0, command
    assert "channel = giveaway" in capsys.readouterr().out
    assert len(set(column(scores, "score"))) > 10
    if "tutorial" in page:
        exec(*blocks("docs/serving.md", "python"), names := {})
        assert names["scores"].shape == [2]


@pytest.mark.parametrize("page", ["data", "recommending", "retraining", "scaling"])
def test_other_commands_parse(page):
    assert {main.parse(command).command for command in commands(f"docs/{page}.md", "sh")} <= {
        "train",
        "update",
        "history",
    }
    assert commands(f"docs/{page}.md", "sh")


def test_python_examples_run(tmp_path, monkeypatch):
    estimator, first, frames, backbone, last = blocks("docs/python.md", "python")
    (tmp_path / "gated.py").write_text(backbone)
    monkeypatch.syspath_prepend(tmp_path)
    exec(estimator + first + frames + last, names := {})
    assert len(names["probabilities"]) == len(names["why"]) and len(names["top"]) == 15
    assert (tmp_path / "runs/scores.parquet").exists() and (tmp_path / "runs/gated/export/1").exists()


def test_every_flag_and_default_is_listed():
    page = (ROOT / "docs/commands.md").read_text()
    rows = [f"| `--{field.name}` |" for cls in (Logs, Reading) for field in dataclasses.fields(cls) if field.metadata]
    for name, value in bindings(Settings()).items():
        if not name.startswith("Settings."):
            rows.append(f"| `{name}` | `{list(value) if isinstance(value, tuple) else value!r}` |")
    assert [row for row in rows if row not in page] == []


def test_the_statistics_example_gives_what_it_says():
    exec(*blocks("docs/statistics.md", "python"), names := {})
    assert np.unique(names["for_serving"]) == pytest.approx([-1.1, 0, 1.1], abs=0.15)
    assert names["for_training"].shape == names["for_serving"].shape
