"""What data was prepared from, to tell whether a folder belongs to the command at hand."""

import dataclasses
import hashlib
import json
from typing import Any

from cctl_tf import files
from cctl_tf.data import readers
from cctl_tf.errors import NoRows
from cctl_tf.settings import Logs, Preparation, bindings

_PATHS = ("Logs.source", "Logs.target", "Logs.valid", "Logs.test", "Reading.user_table", "Reading.item_table")


def _digests(paths: list[str], whole: bool, each: bool) -> list[str]:
    """Of `each` file, or else of all the files up to each.

    They are of content, not paths or times, so that logs fetched anew to another machine still match.
    """
    found, digest = [], hashlib.sha256()
    for path in paths:
        digest = hashlib.sha256() if each else digest
        digest.update(str(files.gfile.stat(path).length).encode())
        with files.gfile.GFile(path, "rb") as file:
            while chunk := file.read(2**22 if whole else 2**12):
                digest.update(chunk)
                if not whole:
                    break
        found.append(digest.hexdigest()[:16])
    return found


def _expand(spec: str, name: str, earlier: dict[str, Any] | None) -> list[str]:
    try:
        return readers.expand(spec)
    except NoRows:
        if earlier and name == "Logs.source":
            return []
        raise


def describe(logs: Logs, preparation: Preparation, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """The flags and settings, and the files: a digest of each, and those that the chain of warm starts has `learnt`.

    The `identity` holds all that shapes the data. Of streamed files it covers the size and the first bytes.
    """
    identity, whole = bindings(logs) | bindings(preparation), not logs.stream
    learnt = set(learnt_files(earlier)) if earlier else set()
    digests: dict[str, dict[str, str]] = {}
    for name in filter(identity.get, _PATHS):
        paths = _expand(identity[name], name, earlier)
        digests[name] = dict(zip(paths, _digests(paths, whole, each=True), strict=True))
        running = list(digests[name].values()) if len(paths) < 2 else _digests(paths, whole, each=False)
        identity[name] = f"content {running[-1] if running else ''}"
        # Format 1 has one digest for all the files of a flag.
        known = max((place + 1 for place, digest in enumerate(running) if digest in learnt), default=0)
        learnt |= set(list(digests[name].values())[:known])
    identity["--warm_start"] = earlier and hashlib.sha256(json.dumps(earlier["identity"]).encode()).hexdigest()[:16]
    return {"logs": dataclasses.asdict(logs), "identity": identity, "files": digests, "learnt": sorted(learnt)}


def learnt_files(described: dict[str, Any]) -> list[str]:
    """The digests of the files that this data, or any that it went on from, has trained on."""
    found = list(described.get("learnt", []))
    for role in ("source", "target", "valid", "test") if described.get("refitted") else ("source", "target"):
        found += described.get("files", {}).get(f"Logs.{role}", {}).values()
        found += [content.split()[-1]] if (content := described["identity"][f"Logs.{role}"]) else []
    return found


def new_files(described: dict[str, Any]) -> dict[str, list[str]]:
    """For each flag that gave rows, by its name, the files that have not been learnt."""
    learnt = set(described["learnt"])
    return {
        name.split(".")[1]: [path for path, digest in digests.items() if digest not in learnt]
        for name, digests in described["files"].items()
    }


def difference(stored: dict[str, Any], wanted: dict[str, Any]) -> str | None:
    """The first entry that differs, in words. A setting that `stored` predates does not count."""
    for name, value in json.loads(json.dumps(wanted)).items():
        if stored.get(name, value) != value:
            return f"{name} was {stored[name]!r} and is now {value!r}"
    return None
