"""A real Ray cluster on one machine: ray_cluster.py FOLDER WORKERS KILL_GLOB COMMAND...

Each node has a network namespace of its own, joined only to the others, and a TMPDIR that the others cannot see. Ray
listens on the network and looks for cloud metadata, so this is itself to be run under `unshare --net`, with no route
out. COMMAND runs on the head, which takes no tasks. Once a file matches KILL_GLOB, the last worker is killed. Prints as
JSON the command's exit status and output, and each node's CPU seconds, bytes read and peak memory.
"""

import collections
import contextlib
import glob
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

HEAD = "10.77.0.1:6379"
folder, workers, kill_glob, command = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4:]
assert not [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]
PRIVATE = "/mnt"  # Each node mounts a folder of its own here. Ray's sockets need a short path.
ENVIRONMENT = os.environ | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_TMPDIR": PRIVATE,
    "TMPDIR": PRIVATE,
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "1000",
}


def inside(node, *arguments):
    return ["nsenter", f"--target={node.pid}", "--net", "--mount", f"--wd={os.getcwd()}", *map(str, arguments)]


def ip(line, node=None):
    subprocess.run(inside(node, "ip", *line.split()) if node else ["ip", *line.split()], check=True)


def new_node(number):
    """A process that holds the node's namespaces."""
    (folder / f"node{number}").mkdir(parents=True)
    holding = f'mount --bind "$0" {PRIVATE} && echo && exec sleep infinity'
    node = subprocess.Popen(["unshare", "--net", "--mount", "sh", "-c", holding, folder / f"node{number}"], stdout=-1)
    node.stdout.readline()
    ip(f"link add node{number} type veth peer name link netns {node.pid}")
    ip(f"link set node{number} master switch up")
    for line in ("link set lo up", f"address add 10.77.0.{number + 1}/24 dev link", "link set dev link up"):
        ip(line, node)
    return node


def start_ray(number):
    flags = [f"--node-ip-address=10.77.0.{number + 1}", f"--object-store-memory={2**30 + 2**29}"]
    role = ["--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false", "--disable-usage-stats"]
    if number:
        role = [f"--address={HEAD}", "--num-cpus=1"]
    arguments = inside(nodes[number], sys.executable, "-m", "ray.scripts.scripts", "start", *flags, *role)
    return subprocess.Popen(arguments, env=ENVIRONMENT, stdout=subprocess.DEVNULL)


def processes_of(node):
    namespace = os.readlink(f"/proc/{node.pid}/ns/net")
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{process.pid}/ns/net") == namespace and process.pid != node.pid:
                yield process


def kill(node):
    for process in processes_of(node):
        with contextlib.suppress(psutil.Error):
            process.kill()


def measure(number):
    """Memory is what is resident and private: it leaves out mapped files and Ray's object store."""
    memory = 0
    for process in processes_of(nodes[number]):
        with contextlib.suppress(psutil.Error):
            usage[number][process.pid] = sum(process.cpu_times()[:2]), process.io_counters().read_chars
            resident = process.memory_info()
            memory += resident.rss - resident.shared
    peaks[number] = max(peaks[number], memory)


ip("link add switch up type bridge")
nodes = [new_node(number) for number in range(1 + workers)]
usage, peaks, killed = collections.defaultdict(dict), collections.Counter(), False
try:
    assert start_ray(0).wait() == 0
    starting = [start_ray(number) for number in range(1, len(nodes))]
    assert [process.wait() for process in starting] == [0] * workers
    with open(folder / "output", "w+") as output:
        driver = subprocess.Popen(inside(nodes[0], *command), env=ENVIRONMENT, stdout=output, stderr=output)
        deadline = time.monotonic() + float(os.environ.get("CLUSTER_SECONDS", 300))
        while driver.poll() is None and time.monotonic() < deadline:
            for number in range(len(nodes)):
                measure(number)
            if kill_glob and not killed and glob.glob(kill_glob):
                kill(nodes[-1])
                killed = True
            time.sleep(0.5)
        output.seek(0)
        figures = [[*map(sum, zip(*usage[n].values(), strict=True)), peaks[n]] for n in range(len(nodes))]
        print(json.dumps({"status": driver.poll(), "output": output.read(), "killed": killed, "nodes": figures}))
finally:
    for node in nodes:
        kill(node)
        node.kill()
