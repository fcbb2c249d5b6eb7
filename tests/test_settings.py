"""Column lists, gin and flags: all that is checked before TensorFlow starts."""

import dataclasses
import subprocess
import sys

import pytest
from helpers import COMMAND
from hypothesis import given
from hypothesis import strategies as st

from cctl_tf import Logs, Settings, UserError, load_settings
from cctl_tf.cli import config, main
from cctl_tf.features import columns
from cctl_tf.settings import METHODS, bindings, from_dict
from cctl_tf.spec import parse_columns
from cctl_tf.training import memory


@given(
    st.lists(st.tuples(st.text(min_size=1).map(str.strip).filter(bool), st.sampled_from(["id", "tags"])), max_size=4)
)
def test_any_name_can_be_quoted(declared):
    text = ",".join('"{}":{}'.format(name.replace('"', '""'), kind) for name, kind in declared)
    assert [(column.name, column.kind) for column in parse_columns(text)] == declared


def test_a_sequence_lists_the_item_id_unless_told_otherwise():
    task = Logs(target="t", label="y", user="u, seen:sequence, kinds:sequence=Kind", item="i,kind", shared="U").task()
    vocabularies = [feature.vocabulary for feature in columns.declare(task, "target").values()]
    assert vocabularies == ["shared-0", "target-3", "target-4", "target-3", "target-4"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"user": "u:numric"}, "did you mean 'numeric'"),
        ({"user": "u,U"}, "named twice"),
        ({"user": "", "item": ""}, "no column to learn from"),
        ({"shared": "users"}, "--shared names 'users'"),
        ({"context": "Y"}, "cannot also be a feature"),
        ({"context": ",".join(f"c{n}" for n in range(1000))}, "the limit is 1000"),
        ({"domain_column": "d"}, "go together"),
        ({"source_names": "x=y"}, "renames 'x'"),
        ({"negative_rate": 0.0}, "above 0 and at most 1"),
    ],
)
def test_mistakes_in_logs(changes, message):
    with pytest.raises(UserError, match=message):
        logs = Logs(**{"source": "s", "target": "t", "label": "y", "user": "u", "item": "i"} | changes)
        columns.declare(logs.task(), "target")


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Schedule.pases=3", "did you mean 'Schedule.passes'"),
        ("Shedule.passes=3", "did you mean 'Schedule'"),
        ("Network.backbone=dcn", "text in quotes"),
        ("Schedule.passes='3'", "must be of type int"),
        ("Schedule.passes=-1", "at least 0"),
        ("Network.units=[]", "list of positive"),
        ("Schedule.passes=%N", "has no value"),
        ("train/Schedule.passes=3", "take no scope"),
        ("Settings.network=3", "Settings.network"),
        ("Network.backbone=@Nowhere", "no section or configurable Nowhere"),
    ],
)
def test_mistakes_in_gin(binding, message):
    with pytest.raises(UserError, match=message):
        load_settings(gin_params=[binding])


def test_the_defaults_are_the_method_cctl_and_its_control_is_target_only():
    assert load_settings() == Settings()
    assert load_settings().target_only() == load_settings("target_only")


@pytest.mark.parametrize("method", METHODS)
def test_settings_survive_gin_and_json(method, tmp_path):
    settings = load_settings(method, ["reference"], ["Network.units=[3, 2]"], seed=4)
    (tmp_path / "c.gin").write_text("".join(f"{k} = {v!r}\n" for k, v in bindings(settings).items()))
    assert config.load(None, [tmp_path / "c.gin"], [], {})[1] == settings
    assert load_settings(gin_files=[method]) == load_settings(method)
    other = load_settings("target_only", [tmp_path / "c.gin"])
    assert (other.method, other.uses_source, other.network) == ("target_only", False, settings.network)
    assert from_dict(Settings, dataclasses.asdict(settings)) == settings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--output_dir=x", "--sorce=a"], "did you mean '--source'"),
        (["train", "--output_dir=x", "--method=pool"], "did you mean 'pooled'"),
        (["train", "--output_dir=x", "--gin_file=nope"], "no such gin file"),
        (["train", "--output_dir=x", "--prepared=p", "--label=y"], "--label cannot go with it"),
        (["predict", "--model=x"], "--input"),
        (["trian"], "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode and message in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("module", main.COMMANDS.values())
def test_each_command_has_help(module, capsys):
    with pytest.raises(SystemExit, match="0"):
        main.parse(["cctl-tf", module.__name__.rpartition(".")[2], "--help"])
    assert module.__doc__.split()[0] in capsys.readouterr().out


def test_flags_are_read_without_tensorflow():
    check = "import sys, cctl_tf.cli.main, cctl_tf.cli.config; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_flags_can_come_from_a_file(tmp_path):
    (tmp_path / "flags").write_text("# The logs\n--source=a.csv\n--source=b.csv\n--label=y\n")
    flags = main.parse(["cctl-tf", "train", f"--flagfile={tmp_path / 'flags'}", "--output_dir", "run"])
    assert (flags.source, flags.label, flags.output_dir) == (["a.csv", "b.csv"], "y", "run")


def test_the_memory_check_heeds_a_containers_limit(tmp_path, monkeypatch):
    for name, text in {"unlimited": "max\n", "limited": "1000000\n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / name for name in ("absent", "unlimited", "limited")])
    assert memory.available() == 1_000_000
