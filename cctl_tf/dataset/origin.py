"""What data was prepared from, to tell whether a folder belongs to the command at hand."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from cctl_tf import files
from cctl_tf.dataset import opening
from cctl_tf.errors import Note, Say, UserError
from cctl_tf.io import readers
from cctl_tf.settings import Logs, Preparation, bindings, from_dict, to_dict
from cctl_tf.tasks import pools, work

# The settings that name files.
_TRAINING_PATHS = ("Logs.source", "Logs.target")
_HELD_OUT_PATHS = ("Logs.valid", "Logs.test")
_JOINED_PATHS = ("Reading.user_table", "Reading.item_table", "Logs.target_clicks", "Logs.source_clicks")
_PATHS = (*_TRAINING_PATHS, *_HELD_OUT_PATHS, *_JOINED_PATHS)
# Digests are stored, so the first two of these must not change.
_DIGEST_CHARACTERS = 16  # 64 bits, which no two files share by accident.
_HEAD_BYTES = 2**12  # All that --stream reads of a file for its digest.
_DIGESTS = 3
_READ_BYTES = 2**22  # Few large reads suit an object store.


@dataclasses.dataclass(frozen=True)
class Origin:
    """The flags, settings and files behind some data.

    Attributes:
        logs: The fields of `Logs`.
        identity: All that shapes the data, with a digest in place of each flag's files.
        files: For each such flag, the digest of each file.
        learnt: The digests of the files that earlier runs in its chain of warm starts have learnt.
        refitted: Whether its training rows are another folder's held-out rows.
        digests: How files were digested. From 3 on, each by itself, so that it can be done in parallel; and under
            --stream, remote ones by their URL. A chain of runs keeps the way of its first.
    """

    logs: dict[str, Any]
    identity: dict[str, Any]
    files: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    learnt: list[str] = dataclasses.field(default_factory=list)
    refitted: bool = False
    digests: int = 2

    @classmethod
    def of(cls, logs: Logs, preparation: Preparation, earlier: "Origin | None", stored: "Origin | None") -> "Origin":
        """Digests the files that `logs` names.

        Args:
            earlier: The origin of the data that a warm start goes on from.
            stored: The origin that this one is to be compared with.
        """
        way = min([_DIGESTS, *(other.digests for other in (earlier, stored) if other)])
        identity = bindings(logs) | bindings(preparation) | {"Logs.list_separator": logs.separator}
        learnt = set(earlier.trained_on() if earlier else ())
        by_file: dict[str, dict[str, str]] = {}
        for name in _PATHS:
            if not identity.get(name):
                continue
            is_source = name == "Logs.source"
            specs = logs.source_specs if is_source else [identity[name]]
            spec_digests = []
            by_file[name] = {}
            for spec in specs:
                paths = opening.new_files(spec, (), may_be_absent=bool(earlier) and is_source)
                file_digests, running_digests = _digests(paths, whole=not logs.stream, way=way)
                by_file[name] |= zip(paths, file_digests, strict=True)
                spec_digests += running_digests[-1:]
                # Format 1 has only one digest for all the files of a flag, which matches a leading run of today's.
                matches = [count for count, digest in enumerate(running_digests, 1) if digest in learnt]
                learnt.update(file_digests[: max(matches, default=0)])
            identity[name] = f"content {','.join(spec_digests)}"
        identity["--warm_start"] = None
        if earlier:
            digest = hashlib.sha256(json.dumps(earlier.identity).encode())
            identity["--warm_start"] = digest.hexdigest()[:_DIGEST_CHARACTERS]
        return cls(to_dict(logs), identity, by_file, sorted(learnt), digests=way)

    @property
    def flags(self) -> Logs:
        return from_dict(Logs, self.logs)

    def trained_on(self) -> list[str]:
        """The digests of the files that this data, or any that it went on from, trains on."""
        digests = list(self.learnt)
        names = _TRAINING_PATHS + _HELD_OUT_PATHS if self.refitted else _TRAINING_PATHS
        for name in names:
            digests += self.files.get(name, {}).values()
            digests.append(self.identity[name].removeprefix("content "))
        return [digest for digest in digests if digest]

    def trained_paths(self, digests: Mapping[str, str]) -> list[str]:
        """Those of some files that it has trained on. Takes the digests of their whole content."""
        if self.logs["stream"]:
            digests = dict(zip(digests, _digests(list(digests), whole=False, way=self.digests)[0], strict=True))
        trained = set(self.trained_on())
        return [path for path, digest in digests.items() if digest in trained]

    def learnt_paths(self) -> set[str]:
        """The paths of those of its files that an earlier run has learnt."""
        learnt = set(self.learnt)
        return {path for digests in self.files.values() for path, digest in digests.items() if digest in learnt}


def digests_of_logs(logs: Logs, say: Say) -> dict[str, str]:
    """The digest of each file of the sources and the target. Some paths may have no file yet, but not all."""
    specs = [spec for spec in (*logs.source_specs, logs.target) if spec != opening.NO_FILES]
    by_spec = {spec: opening.new_files(spec, (), may_be_absent=True) for spec in specs}
    absent = [spec for spec, paths in by_spec.items() if not paths]
    is_there = any(files.gfile.exists(pattern) for spec in absent for pattern in readers.patterns(spec))
    if len(absent) == len(by_spec) and not is_there:
        raise UserError(f"{' and '.join(absent)}: no such file")
    for spec in absent:
        say(Note(f"{spec} has no file."))
    return {path: _digest(path, whole=True) for paths in by_spec.values() for path in paths}


def _digest(path: str, whole: bool) -> str:
    work.check_visible(path)
    hasher = hashlib.sha256()
    for chunk in _identifying_bytes(path, whole, by_url=True):
        hasher.update(chunk)
    return hasher.hexdigest()[:_DIGEST_CHARACTERS]


def _digests(paths: list[str], whole: bool, way: int) -> tuple[list[str], list[str]]:
    """Returns the digest of each file, and digests of runs of files from the first, of which the last is of all."""
    if way < _DIGESTS:
        return _running_digests(paths, whole)
    digests = list(pools.current().map("identify files", _digest, paths, whole))
    if len(digests) < 2:
        return digests, digests
    return digests, [hashlib.sha256("".join(digests).encode()).hexdigest()[:_DIGEST_CHARACTERS]]


def _running_digests(paths: list[str], whole: bool) -> tuple[list[str], list[str]]:
    """The digest of each file, and that of all the files up to each."""
    file_digests: list[str] = []
    running_digests = []
    running = hashlib.sha256()
    for path in paths:
        # The first file's digest is the running one, so its bytes need be hashed only once.
        hashers = [running, hashlib.sha256()] if file_digests else [running]
        for chunk in _identifying_bytes(path, whole, by_url=False):
            for hasher in hashers:
                hasher.update(chunk)
        file_digests.append(hashers[-1].hexdigest()[:_DIGEST_CHARACTERS])
        running_digests.append(running.hexdigest()[:_DIGEST_CHARACTERS])
    return file_digests, running_digests


def _identifying_bytes(path: str, whole: bool, by_url: bool) -> Iterator[bytes]:
    """A file's size and content, so that logs fetched anew to another machine still match.

    Unless `whole`, only its first bytes; and with `by_url` none of a remote file, where the least read fetches 64 MB.
    """
    status = files.gfile.stat(path)
    yield str(status.length).encode()
    if by_url and not whole and files.is_remote(path):
        yield f" {status.mtime_nsec} {path}".encode()
        return
    with files.gfile.GFile(path, "rb") as file:
        yield file.read(_HEAD_BYTES)
        while whole and (chunk := file.read(_READ_BYTES)):
            yield chunk


def difference(stored: dict[str, Any], wanted: dict[str, Any]) -> str | None:
    """Describes the first entry in which two identities differ. A setting that `stored` lacks does not count."""
    for name, value in json.loads(json.dumps(wanted, default=dataclasses.asdict)).items():
        if stored.get(name, value) != value:
            return f"{name} was {stored[name]!r} and is now {value!r}"
    return None
