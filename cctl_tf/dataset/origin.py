"""What data was prepared from, to tell whether a folder belongs to the command at hand."""

import dataclasses
import hashlib
import json
from typing import Any

from cctl_tf import files
from cctl_tf.dataset import opening
from cctl_tf.settings import Logs, Preparation, bindings, from_dict, to_dict

_PATHS = ("Logs.source", "Logs.target", "Logs.valid", "Logs.test", "Reading.user_table", "Reading.item_table")


@dataclasses.dataclass(frozen=True)
class Origin:
    """The flags, settings and files behind some data.

    Attributes:
        logs: The fields of `Logs`.
        identity: All that shapes the data, with a digest in place of each flag's files.
        files: For each such flag, the digest of each file.
        learnt: The digests of the files that earlier runs in its chain of warm starts have learnt.
        refitted: Whether its training rows are another folder's held-out rows.
    """

    logs: dict[str, Any]
    identity: dict[str, Any]
    files: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    learnt: list[str] = dataclasses.field(default_factory=list)
    refitted: bool = False

    @classmethod
    def of(cls, logs: Logs, preparation: Preparation, earlier: "Origin | None") -> "Origin":
        identity = bindings(logs) | bindings(preparation) | {"Logs.list_separator": logs.separator}
        learnt, by_file = set(earlier.trained_on() if earlier else ()), dict[str, dict[str, str]]()
        for name in filter(identity.get, _PATHS):
            totals, by_file[name] = [], {}
            for spec in logs.source_specs if name == "Logs.source" else [identity[name]]:
                paths = opening.new_files(spec, (), may_be_absent=bool(earlier) and name == "Logs.source")
                own, running = _digests(paths, whole=not logs.stream)
                by_file[name] |= zip(paths, own, strict=True)
                totals += running[-1:]
                # Format 1 has only one digest for all the files of a flag.
                known = max((count for count, digest in enumerate(running, 1) if digest in learnt), default=0)
                learnt.update(own[:known])
            identity[name] = f"content {','.join(totals)}"
        identity["--warm_start"] = earlier and hashlib.sha256(json.dumps(earlier.identity).encode()).hexdigest()[:16]
        return cls(to_dict(logs), identity, by_file, sorted(learnt))

    @property
    def flags(self) -> Logs:
        return from_dict(Logs, self.logs)

    def trained_on(self) -> list[str]:
        """The digests of the files that this data, or any that it went on from, trains on."""
        found = list(self.learnt)
        for name in _PATHS[: 4 if self.refitted else 2]:
            found += [*self.files.get(name, {}).values(), self.identity[name].removeprefix("content ")]
        return [digest for digest in found if digest]

    def learnt_paths(self) -> set[str]:
        learnt = set(self.learnt)
        return {path for digests in self.files.values() for path, digest in digests.items() if digest in learnt}


def _digests(paths: list[str], whole: bool) -> tuple[list[str], list[str]]:
    """Of each file, and of all the files up to each. Unless `whole`, they cover a file's size and first bytes.

    They are of content, not paths or times, so that logs fetched anew to another machine still match.
    """
    own: list[str] = []
    running, total = [], hashlib.sha256()
    for path in paths:
        digests = [total, hashlib.sha256()] if own else [total]
        with files.gfile.GFile(path, "rb") as file:
            chunk = str(files.gfile.stat(path).length).encode() + file.read(2**12)
            while chunk:
                for digest in digests:
                    digest.update(chunk)
                chunk = file.read(2**22) if whole else b""
        own.append(digests[-1].hexdigest()[:16])
        running.append(total.hexdigest()[:16])
    return own, running


def difference(stored: dict[str, Any], wanted: dict[str, Any]) -> str | None:
    """The first entry that differs, in words. A setting that `stored` predates does not count."""
    for name, value in json.loads(json.dumps(wanted, default=dataclasses.asdict)).items():
        if stored.get(name, value) != value:
            return f"{name} was {stored[name]!r} and is now {value!r}"
    return None
