"""A whole run on logs in partitions: on this machine, or on Ray clusters of local network namespaces.

Clusters need Linux, `unshare`, `nsenter` and `ip`.
"""

import argparse
import collections
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import header, metrics, row, write_timed

_LAUNCHER = Path(__file__).parents[1] / "tests" / "ray_cluster.py"
_ROWS_PER_USER = 20
_ROWS_PER_ITEM = 200


def drive(figures: str, arguments: list[str]) -> None:
    """Runs `cctl-tf`, and stores the seconds and this process's CPU seconds in preparing and in counting."""
    from cctl_tf.cli import main, runtime
    from cctl_tf.settings import Settings

    runtime.set_up_training(Settings())
    runtime.start_tensorflow()
    from cctl_tf.runs import refit, train
    from cctl_tf.training import fit

    spent = collections.Counter()

    def clocked(module, name, step):
        function = getattr(module, name)

        def wrapper(*given, **named):
            start, cpu = time.perf_counter(), time.process_time()
            result = function(*given, **named)
            spent.update({step: time.perf_counter() - start, f"{step} cpu": time.process_time() - cpu})
            return result

        setattr(module, name, wrapper)

    clocked(train, "take_data", "prepare")
    clocked(refit, "prepare", "prepare")
    clocked(fit, "fit_statistics", "count")
    clocked(refit, "count_on", "count")
    start = time.perf_counter()
    status = main.main(main.parse(["cctl-tf", *arguments]))
    spent.update({"all": time.perf_counter() - start, "all cpu": time.process_time()})
    spent["bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(figures).write_text(json.dumps(spent))
    sys.exit(status)


def measure(folder: Path, flags: list[str], rows: int, workers: int) -> None:
    run = folder / "run"
    command = [sys.executable, __file__, "--drive", str(folder / "figures"), "train", *flags, f"--output_dir={run}"]
    nodes = []
    if workers:
        isolated = ["unshare", "--net", *(["--user", "--map-root-user"] if os.geteuid() else [])]
        launcher = [*isolated, sys.executable, _LAUNCHER, folder / "nodes", str(workers), ""]
        environment = os.environ | {"CLUSTER_SECONDS": "7200"}
        found = json.loads(subprocess.check_output([*launcher, *command, "--cluster=10.77.0.1:6379"], env=environment))
        if found["status"] != 0:
            sys.exit(found["output"])
        nodes = found["nodes"]
        shutil.rmtree(folder / "nodes")
    else:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    spent = json.loads((folder / "figures").read_text())
    header(["rows", "workers", "seconds", "preparing", "counting", "driver's peak, GB", "test AUC"])
    seconds = (f"{spent[step]:.0f}" for step in ("all", "prepare", "count"))
    row(f"{rows:,}", workers, *seconds, f"{spent['bytes'] / 1e9:.1f}", f"{metrics(run)['test_auc']:.6f}")
    if nodes:
        header(["node", "CPU seconds", "GB read", "peak memory, GB"])
        for number, (cpu, read, memory) in enumerate(nodes):
            row(f"worker {number}" if number else "head", f"{cpu:.0f}", f"{read / 1e9:.1f}", f"{memory / 1e9:.1f}")
        on_driver = spent["prepare cpu"] + spent["count cpu"]
        share = on_driver / (on_driver + sum(cpu for cpu, *_ in nodes[1:]))
        print(f"\nThe driver spent {on_driver:.0f} CPU seconds in preparing and counting, {share:.1%} of all,", end=" ")
        print(f"and {spent['all cpu'] - on_driver:.0f} in starting, training, evaluating and exporting.", flush=True)
    shutil.rmtree(run)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--drive"]:
        drive(sys.argv[2], sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000_000])
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2, 4], help="0 is this machine alone.")
    options, further_flags = parser.parse_known_args()
    for count in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            logs = write_timed(Path(scratch, "logs"), count, _ROWS_PER_USER, _ROWS_PER_ITEM)
            for size in options.workers:
                measure(Path(scratch), [*logs, *further_flags], count, size)
