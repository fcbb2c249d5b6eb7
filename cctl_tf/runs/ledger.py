"""The record of a run's updates, in its folder `updates/`.

ledger.json          what each update counted, or why it was held back. An update has happened once it is in here.
rows/N-DOMAIN.parquet  the staged rows that update N counted; the target's with the score that they had before it
N/                   the data and the checkpoints after update N. Only the latest is kept.
"""

import dataclasses
from typing import Final

from cctl_tf import files
from cctl_tf.dataset.continuing import Counted
from cctl_tf.runs.folder import Run, Stage

FORMAT: Final = 1


@dataclasses.dataclass(frozen=True)
class Entry:
    """One update that was given new files.

    Attributes:
        number: From 1; 0 if it counted nothing.
        files: The digests of those files.
        rows, newest: For each domain with new rows, how many, and the latest of their times.
        held_back: Why it was; empty otherwise.
        export: The name of the version that it wrote in the run's folder.
    """

    number: int
    date: str
    files: list[str]
    rows: dict[str, int]
    newest: dict[str, float | None]
    held_back: str = ""
    export: str = ""


class Ledger:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._path = run.path("updates", "ledger.json")
        stored = files.read_json(self._path, FORMAT)["entries"] if files.gfile.exists(self._path) else []
        self.entries = [Entry(**entry) for entry in stored]

    @property
    def latest(self) -> Entry | None:
        """The last update that counted rows."""
        return next((entry for entry in reversed(self.entries) if entry.number), None)

    @property
    def number(self) -> int:
        return self.latest.number if self.latest else 0

    def stage(self, number: int) -> Stage:
        folder = self._run.path("updates", str(number))
        return Stage(f"{folder}/data", f"{folder}/", refitted=True, update=number)

    def current(self) -> Stage:
        """The newest counts of the finished run."""
        return self.stage(self.number) if self.number else self._run.stage(bool(self._run.results().refit))

    def rows_path(self, number: int, domain: str) -> str:
        return self._run.path("updates", "rows", f"{number}-{domain}.parquet")

    def counted(self) -> list[Counted]:
        return [
            Counted(domain, self.rows_path(entry.number, domain), entry.newest[domain])
            for entry in self.entries
            for domain in entry.rows
            if entry.number
        ]

    def add(self, entry: Entry) -> None:
        """Records an update, and then deletes the counts of those before it."""
        self.entries.append(entry)
        files.write_json(self._path, {"format": FORMAT, "entries": self.entries})
        for name in files.entries(self._run.path("updates")):
            if name.isdecimal() and int(name) != self.number:
                files.remove(self._run.path("updates", name))
