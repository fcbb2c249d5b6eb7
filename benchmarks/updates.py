"""Updates of 100,000 rows into runs of several sizes, on simulated logs with five rows for each user."""

import argparse
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import cctl, header, row, write_timed

_ROWS = {"source": 90_000, "target": 10_000}
_LATER = 10**8  # Seconds, which is after any of the logs' rows


def write_hour(folder: Path, number: int) -> list[str]:
    """The logs' first rows again at a later time, with a new user in every tenth."""
    flags = []
    for name, count in _ROWS.items():
        rows = pa.Table.from_batches([next(pq.ParquetFile(folder / f"{name}.parquet").iter_batches(count))])
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        users = rows["user_id"].to_numpy()
        columns["user_id"] = users + number * 10**9 * (users % 10 == 0)
        columns["time"] = pc.add(rows["time"], _LATER + number * 10**5)
        pq.write_table(pa.table(columns), path := folder / f"{name}-{number}.parquet")
        flags.append(f"--{name}={path}")
    return flags


def main(sizes: list[int]) -> None:
    header(["rows of the run", "train, seconds", "peak, GB", "first update", "second update", "peak, GB"])
    for rows in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            trained = cctl("train", *write_timed(folder, rows), f"--output_dir={folder / 'run'}")
            first, second = (cctl("update", f"--model={folder / 'run'}", *write_hour(folder, n)) for n in (1, 2))
        seconds = (f"{timed.seconds:.0f}" for timed in (first, second))
        row(f"{rows:,}", f"{trained.seconds:.0f}", f"{trained.gigabytes:.1f}", *seconds, f"{second.gigabytes:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000, 50_000_000])
    main(parser.parse_args().rows)
