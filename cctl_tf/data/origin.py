"""What data was prepared from, to tell whether a folder belongs to the command at hand."""

import dataclasses
import hashlib
import json
from typing import Any

from cctl_tf import files
from cctl_tf.data import readers
from cctl_tf.settings import Logs, Preparation, bindings

_PATHS = ("Logs.source", "Logs.target", "Logs.valid", "Logs.test", "Reading.user_table", "Reading.item_table")


def _digest(spec: str, whole: bool) -> str:
    """Of content, not paths or times, so that logs fetched anew to another machine still match."""
    digest = hashlib.sha256()
    for path in readers.expand(spec):
        digest.update(str(files.gfile.stat(path).length).encode())
        with files.gfile.GFile(path, "rb") as file:
            while chunk := file.read(2**22 if whole else 2**12):
                digest.update(chunk)
                if not whole:
                    break
    return digest.hexdigest()[:16]


def describe(logs: Logs, preparation: Preparation, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """The `identity` holds all that shapes the data. Of streamed files it covers the size and the first bytes."""
    identity = bindings(logs) | bindings(preparation)
    digests = {spec: _digest(spec, not logs.stream) for spec in {identity[name] for name in _PATHS} if spec}
    identity |= {name: f"content {digests[identity[name]]}" for name in _PATHS if identity[name]}
    identity["--warm_start"] = earlier and hashlib.sha256(json.dumps(earlier["identity"]).encode()).hexdigest()[:16]
    return {"logs": dataclasses.asdict(logs), "identity": identity}


def difference(stored: dict[str, Any], wanted: dict[str, Any]) -> str | None:
    """The first entry that differs, in words. A setting that `stored` predates does not count."""
    for name, value in json.loads(json.dumps(wanted)).items():
        if stored.get(name, value) != value:
            return f"{name} was {stored[name]!r} and is now {value!r}"
    return None
