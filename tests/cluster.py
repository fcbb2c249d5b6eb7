"""Runs a command as a cluster of local processes: cluster.py '{"worker": 2}' KILL_FILE COMMAND...

TensorFlow's servers listen on every interface, so this is to be run in a network namespace with loopback alone.
Once KILL_FILE exists the last worker is killed. Prints each task's exit status, output and bytes read as JSON.
"""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time

import psutil

counts, kill_file, command = json.loads(sys.argv[1]), sys.argv[2], sys.argv[3:]
assert not [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
ports = itertools.count(20000)
cluster = {kind: [f"127.0.0.1:{next(ports)}" for _ in range(count)] for kind, count in counts.items()}
tasks = {}
for kind, count in counts.items():
    for index in range(count):
        config = json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})
        output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        process = subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config}, stdout=output, stderr=output)
        tasks[f"{kind}{index}"] = process, output
awaited = [tasks["chief0"][0]] if "ps" in counts else [process for process, _ in tasks.values()]
deadline, read = time.monotonic() + float(os.environ.get("CLUSTER_SECONDS", 150)), dict.fromkeys(tasks, 0)
try:
    while any(process.poll() is None for process in awaited) and time.monotonic() < deadline:
        if os.path.exists(kill_file):
            awaited[-1].kill()
            deadline = min(deadline, time.monotonic() + 3)  # As a job's manager would, stop the others too.
        for name, (process, _) in tasks.items():
            with contextlib.suppress(psutil.Error):
                read[name] = psutil.Process(process.pid).io_counters().read_chars
        time.sleep(0.05)
    if "ps" in counts:  # Their job's manager would now stop the other tasks.
        for process, _ in tasks.values():
            process.terminate()
            process.wait(10)
finally:
    for process, output in tasks.values():
        process.kill()
        output.seek(0)
print(json.dumps({name: [process.wait(), output.read(), read[name]] for name, (process, output) in tasks.items()}))
