"""One run with every kind of column, and all that can be done with it."""

import dataclasses
import gzip
import json
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from helpers import COMMAND, ENVIRONMENT, column, example, ids_only, quick, read_csv, snapshot, write_csv
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

import cctl_tf
from cctl_tf import UserError
from cctl_tf.cli import config, main
from cctl_tf.settings import Serving

pytestmark = pytest.mark.slow

HOSTILE = "<script>document.title='hacked'</script>$x^$"
SETTINGS = quick("cctl", "Transfer.probe_rows=1024")
TEXTS = ("user_id", "segment", "item_id", "category", "Size: class", "seen")


@pytest.fixture(scope="module")
def logs(small_logs, tmp_path_factory):
    folder, paths = tmp_path_factory.mktemp("logs"), {}
    for domain in ("source", "target"):
        rows = read_csv(getattr(small_logs, domain))
        for n, row in enumerate(rows):
            row |= {"Size: class": n % 3, "position": n % 4, "looks": f"{n % 2}|{n % 5}"}
            row["seen"] = "|".join(earlier["item_id"] for earlier in rows[n - n % 4 : n])
            if row.get("device") == "tv":
                row["device"] = HOSTILE
        paths[domain] = write_csv(folder / f"{domain}.csv", rows)
    return dataclasses.replace(
        small_logs,
        **paths,
        user=f"{small_logs.user},seen:sequence",
        item=f'{small_logs.item},looks:vector,"Size: class":hashed',
        training_only="position",
    )


@pytest.fixture(scope="module")
def run(logs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    cctl_tf.train(logs, folder, SETTINGS, refit=False)
    return folder


@pytest.fixture(scope="module")
def rows(logs):
    """The test rows, which are the last tenth."""
    return [{k: v for k, v in row.items() if k != "position"} for row in read_csv(logs.target)[-250:]]


@pytest.fixture(scope="module")
def scores(run, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    assert cctl_tf.predict(run, write_csv(folder / "in.csv", rows), folder / "out.csv") == 250
    assert [{k: v for k, v in row.items() if k != "score"} for row in read_csv(folder / "out.csv")] == rows
    return column(folder / "out.csv", "score")


def typed(row):
    numbers = {
        "age": float(row["age"]),
        "price": float(row["price"]),
        "looks": list(map(float, row["looks"].split("|"))),
    }
    return {name: row[name] for name in TEXTS} | numbers


def request(rows):
    return {name: [typed(row)[name] for row in rows] for name in typed(rows[0])}


def run_script(name, arguments, requests, **environment):
    command = [sys.executable, Path(__file__).with_name(name), *arguments]
    done = subprocess.run(command, input=pickle.dumps(requests), capture_output=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr.decode()
    return [np.array(scores) for scores in pickle.loads(done.stdout)]


def graph_mode(export, requests):
    return run_script("graph_loader.py", [export], requests)


def cpp_runtime(export, requests):
    if not (library := os.environ.get("LIBTENSORFLOW")):
        pytest.skip("LIBTENSORFLOW does not name a libtensorflow.so")
    saved = saved_model_pb2.SavedModel.FromString((export / "saved_model.pb").read_bytes()).meta_graphs[0]
    calls = []
    for name, inputs in requests:
        signature = saved.signature_def[name]
        kinds = {key: tf.as_dtype(spec.dtype).as_numpy_dtype for key, spec in signature.inputs.items()}
        feeds = {signature.inputs[key].name: np.array(values, kinds[key]) for key, values in inputs.items()}
        calls.append((feeds, signature.outputs["score"].name))
    return run_script("c_loader.py", [library, export], calls, LD_LIBRARY_PATH=os.path.dirname(library))


def test_the_run_folder(run, logs):
    found = json.loads((run / "metrics.json").read_text())
    assert found["train_rows"] > 10_000 and found["train_rows_per_second"] > 0 and found["resumed_from_step"] == 0
    assert found["valid_auc"] > 0.6 and found["verdict"]["split"] == "test"
    assert config.load(None, [run / "config.gin"], [], {}) == (logs, SETTINGS)
    (events,) = (run / "tensorboard" / "model").iterdir()
    tags = {value.tag for event in tf.compat.v1.train.summary_iterator(str(events)) for value in event.summary.value}
    assert tags == {"loss_pure", "loss_tgt", "reward", "weight", "sync", "valid_auc"}


def test_a_finished_run_is_left_alone_and_another_is_refused(run, logs, tmp_path):
    before, said = snapshot(run), []
    cctl_tf.train(logs, run, SETTINGS, refit=False, say=said.append)
    assert "already finished" in said[0]
    with pytest.raises(UserError, match="holds another run: --norefit was True"):
        cctl_tf.train(logs, run, SETTINGS)
    with pytest.raises(UserError, match=r"holds another run: Settings.seed was 0 and is now 1"):
        cctl_tf.train(logs, run, dataclasses.replace(SETTINGS, seed=1), refit=False)
    fewer = write_csv(tmp_path / "t.csv", read_csv(logs.target)[1:])
    with pytest.raises(UserError, match=r"holds other data: Logs.target"):
        cctl_tf.train(dataclasses.replace(logs, target=fewer), run, SETTINGS, refit=False)
    with pytest.raises(UserError, match="neither empty nor a run folder"):
        cctl_tf.train(logs, tmp_path, SETTINGS)
    assert snapshot(run) == before
    shutil.rmtree(shutil.copytree(run, tmp_path / "bare") / "data")
    with pytest.raises(UserError, match="whose data folder is gone"):
        cctl_tf.train(logs, tmp_path / "bare", SETTINGS)


def test_evaluate_agrees_with_the_runs_own_figures(run, rows, tmp_path, capsys):
    flags = ["cctl-tf", "evaluate", f"--model={run}", f"--input={write_csv(tmp_path / 'a.csv', rows)}", "--json"]
    assert main.main(main.parse(flags)) == 0
    found = json.loads((run / "metrics.json").read_text())
    assert json.loads(capsys.readouterr().out) == pytest.approx(found["models"][found["exported"]]["test"], abs=1e-4)


@pytest.mark.parametrize("loader", [graph_mode, cpp_runtime])
def test_every_signature_and_warm_up_request(loader, run, rows, scores, tmp_path):
    moved = shutil.copytree(run / "export" / "1", tmp_path / "moved")
    assert str(run).encode() not in (moved / "saved_model.pb").read_bytes()
    user = {name: rows[0][name] for name in ("user_id", "segment", "age", "seen")}
    one_user = request([row | user for row in rows[:5]])
    candidates = one_user | {name: one_user[name][:1] for name in user}
    fresher = ["", "t1", "t1|t2|nothing", "t3|" * 500, ""]
    odd = request(rows[:3]) | {
        "user_id": ["", "?", "é"],
        "price": [np.nan, np.inf, -3e38],
        "looks": [[np.nan, 3e38]] * 3,
    }
    records = tf.data.TFRecordDataset(str(moved / "assets.extra" / "tf_serving_warmup_requests")).as_numpy_iterator()
    warm_ups = [prediction_log_pb2.PredictionLog.FromString(record).predict_log.request for record in records]
    assert len({request.model_spec.signature_name for request in warm_ups}) == 7
    found = loader(
        moved,
        [
            ("serving_default", request(rows)),
            ("examples", {"examples": [example(typed(row) | {"seen": row["seen"].split("|")}) for row in rows]}),
            ("serving_default", one_user),
            ("candidates", candidates),
            ("with_history", one_user | {"history": fresher}),
            ("candidates_with_history", candidates | {"history": ["t1"]}),
            ("serving_default", odd),
            ("examples", {"examples": [example({})]}),
            *(
                (one.model_spec.signature_name, {k: tf.make_ndarray(t) for k, t in one.inputs.items()})
                for one in warm_ups
            ),
        ],
    )
    np.testing.assert_allclose(found[0], scores, atol=1e-5)
    np.testing.assert_allclose(found[1], scores, atol=1e-5)
    np.testing.assert_allclose(found[3], found[2], atol=1e-6)
    assert (np.abs(found[4] - found[2]) > 1e-7).tolist() == [False, True, True, True, False]
    assert found[5][1] == pytest.approx(found[4][1], abs=1e-6)
    assert all(((score > 0) & (score < 1)).all() for score in found[6:])
    assert [len(score) for score in found[8:]] == [1] * 7


def test_python_callers_get_every_signature(run):
    signatures = tf.saved_model.load(str(run / "export" / "1")).signatures
    of_rows = {"serving_default", "candidates", "examples", "with_history", "candidates_with_history"}
    assert set(signatures) == of_rows | {"top_k", "top_k_with_history"}


def test_the_export_holds_the_served_weights_once_and_nothing_else(run):
    shapes = dict(tf.train.list_variables(str(run / "export" / "1" / "variables" / "variables")))
    weights = [name.split("/")[2].replace(".S", "/") for name in shapes if name.startswith("weights/")]
    assert len(weights) == len(set(weights))
    assert {"vectors", "biases", "encodings", "heads/0/backbone/top/kernel"} <= set(weights)
    assert not [name for name in weights if re.search("adam|slots|source|selector", name)]
    assert all(name.startswith(("weights/", "encoder/", "catalogue/", "index/", "_CHECKPOINTABLE")) for name in shapes)
    saved = saved_model_pb2.SavedModel.FromString((run / "export" / "1" / "saved_model.pb").read_bytes()).meta_graphs[0]
    assert not [op.name for op in saved.meta_info_def.stripped_op_list.op if re.search("PyFunc|Adam|Dataset", op.name)]


def test_histories_can_stay_out_of_an_export(run, rows, scores, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    found = cctl_tf.export(copy, tmp_path / "base", Serving(histories=False))
    assert found["published"] == str(tmp_path / "base" / "1") and os.listdir(copy / "export") == ["1"]
    shutil.rmtree(copy)

    def histories(export):
        return [name for name, _ in tf.train.list_variables(f"{export}/variables/variables") if "histories" in name]

    assert histories(run / "export" / "1") and not histories(found["published"])
    cctl_tf.predict(tmp_path / "base", write_csv(tmp_path / "in.csv", rows), tmp_path / "out.csv")
    assert 0 < np.abs(column(tmp_path / "out.csv", "score") - scores).max() < 0.3


def test_output_formats(run, rows, scores, tmp_path):
    pq.write_table(pa.Table.from_pylist([typed(row) | {"Score": 1} for row in rows]), given := tmp_path / "in.parquet")
    cctl_tf.predict(run, given, tmp_path / "out.parquet")
    table = pq.read_table(tmp_path / "out.parquet")
    assert table["looks"].type == pa.list_(pa.float64()) and table.column_names[-2:] == ["input_Score", "score"]
    np.testing.assert_allclose(table["score"], scores, atol=1e-6)
    cctl_tf.predict(run, given, tmp_path / "out.jsonl.gz")
    with gzip.open(tmp_path / "out.jsonl.gz") as file:
        np.testing.assert_allclose([json.loads(line)["score"] for line in file], scores, atol=1e-6)
    (given := tmp_path / "in.jsonl").write_text(json.dumps(sent := typed(rows[0]) | {"more": {"a": [1, True]}}))
    cctl_tf.predict(run, given, tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text()) == sent | {"score": pytest.approx(scores[0], abs=1e-6)}
    (tmp_path / "none.csv").write_text(",".join(rows[0]) + "\n")
    assert cctl_tf.predict(run, tmp_path / "none.csv", tmp_path / "out.csv") == 0


def test_a_failed_predict_leaves_the_earlier_output(run, rows, tmp_path):
    (output := tmp_path / "out.csv").write_text("earlier")
    given = write_csv(tmp_path / "in.csv", [*rows * 200, rows[0] | {"price": "dear"}])
    with pytest.raises(UserError, match="row 50001, column 'price': 'dear'"):
        cctl_tf.predict(run, given, output)
    with pytest.raises(UserError, match="is also an input"):
        cctl_tf.predict(run, given, given)
    with pytest.raises(UserError, match="is not a run folder"):
        cctl_tf.predict(tmp_path, given, output)
    for own in ("metrics.json", "data/held-out-test.parquet", "export/1/assets.extra/cctl_tf.json"):
        with pytest.raises(UserError, match="belongs to what cctl-tf stores"):
            cctl_tf.predict(run, given, run / own)
    assert output.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


def test_sigterm_during_predict_leaves_nothing_and_shows_no_traceback(run, rows, tmp_path):
    flags = [f"--model={run}", f"--input={write_csv(tmp_path / 'in.csv', rows * 2000)}", f"--output={tmp_path}/out.csv"]
    with subprocess.Popen([*COMMAND, "predict", *flags], stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
        while not list(tmp_path.glob(".out.csv*")) and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.2)
        process.terminate()
        assert (process.stderr.read(), process.wait()) == ("cctl-tf: interrupted\n", 143)
    assert os.listdir(tmp_path) == ["in.csv"]


def test_a_truncated_checkpoint_is_named(run, logs, tmp_path):
    for path in shutil.copytree(run, tmp_path / "run").glob("checkpoints/model/round-*.data-*"):
        os.truncate(path, 100)
    with pytest.raises(UserError, match=r"round-\d+: the checkpoint is damaged"):
        cctl_tf.weights(tmp_path / "run", logs.source, tmp_path / "out.csv")


def test_weights_single_out_the_harmful_channel(run, logs, tmp_path):
    cctl_tf.weights(run, logs.source, tmp_path / "weights.csv")
    harmful = np.array([row["channel"] == "giveaway" for row in read_csv(logs.source)])
    weights = column(tmp_path / "weights.csv", "weight")
    assert weights[harmful].mean() < 0.5 * weights[~harmful].mean()


def test_a_training_only_column_steers_weights_and_a_joined_one_tells_the_domains_apart(small_logs, tmp_path):
    kept, rows = ("user_id", "item_id", "channel", "click"), read_csv(small_logs.source) + read_csv(small_logs.target)
    log = write_csv(tmp_path / "log.csv", [{name: row.get(name, "") for name in kept} for row in rows])
    items = write_csv(tmp_path / "items.csv", [{"item_id": row["item_id"], "side": row["item_id"][0]} for row in rows])
    reading = cctl_tf.Reading(item_table=items)
    logs = ids_only(small_logs, source="", target=log, domain_column="side", target_values="t", reading=reading)
    settings = quick("cctl", "Transfer.probe_rows=1024", "Transfer.control=False")
    cctl_tf.train(dataclasses.replace(logs, training_only="channel"), run := tmp_path / "run", settings)
    assert cctl_tf.evaluate(run, log, reading)["rows"] == 2500
    test_weights_single_out_the_harmful_channel(run, small_logs, tmp_path)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
@pytest.mark.parametrize("width", [1200, 375])
def test_the_report_in_a_browser(run, tmp_path, width):
    page = (run / "report.html").read_text()
    assert not re.search(r"""(src|href)=["'](?!data:)""", page)
    # The page allows no script, so a frame around it does the measuring.
    (tmp_path / "frame.html").write_text(
        f'<iframe src="{(run / "report.html").as_uri()}" width={width} onload="const d = this.contentDocument;'
        " document.body.textContent = JSON.stringify({title: d.title, text: d.body.innerText,"
        " scripts: d.scripts.length, overflow: d.documentElement.scrollWidth - d.documentElement.clientWidth,"
        ' charts: [...d.querySelectorAll(`svg`)].length})"></iframe>'
    )
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    command = ["chromium", "--headless", "--no-first-run", "--allow-file-access-from-files", "--dump-dom"]
    command += [*(f"--disable-{name}" for name in quiet), f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        [*command, (tmp_path / "frame.html").as_uri()], capture_output=True, text=True, timeout=90
    ).stdout
    seen = json.loads(re.search(r"<body>(.*)</body>", dom, re.S)[1].replace("&lt;", "<").replace("&gt;", ">"))
    assert seen["title"] == f"{run.name}: cctl-tf report" and "Did the source help?" in seen["text"][:400]
    assert "channel = giveaway" in seen["text"] and "new and known items" in seen["text"].lower()
    assert seen["scripts"] == seen["overflow"] == 0 and "&lt;script&gt;" in page
    assert seen["charts"] >= 4


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on PATH")
def test_a_real_tf_serving_over_rest(run, rows, scores):
    with socket.create_server(("127.0.0.1", 0)) as rest, socket.create_server(("127.0.0.1", 0)) as grpc:
        ports = rest.getsockname()[1], grpc.getsockname()[1]
    flags = [
        f"--rest_api_port={ports[0]}",
        f"--port={ports[1]}",
        "--model_name=m",
        f"--model_base_path={run / 'export'}",
    ]
    body = json.dumps({"instances": [typed(row) for row in rows]}).encode()
    with subprocess.Popen(["tensorflow_model_server", *flags]) as server:
        try:
            for attempt in range(60, -1, -1):
                try:
                    answer = urllib.request.urlopen(
                        f"http://127.0.0.1:{ports[0]}/v1/models/m:predict", body, timeout=10
                    )
                    break
                except OSError:
                    if not attempt:
                        raise
                    time.sleep(0.5)
            np.testing.assert_allclose(json.load(answer)["predictions"], scores, atol=1e-5)
        finally:
            server.kill()
