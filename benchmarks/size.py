"""A whole run's time and memory against its size, beside what the check before training expected."""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

from common import cctl, header, row, write_timed


def measure(name: str, flags: list[str], run: Path) -> None:
    timed = cctl("train", *flags, f"--output_dir={run}", "--norefit", "--verbosity=0")
    expected = float(re.findall(r"will need about ([\d.]+) GB", timed.log)[0])
    row(name, f"{timed.seconds:.0f}", f"{timed.gigabytes:.1f}", f"{expected:.1f}")
    shutil.rmtree(run)


def main(folder: Path, sizes: list[int]) -> None:
    header(["run", "seconds", "peak memory, GB", "expected, GB"])
    for rows in sizes:
        flags = write_timed(folder / "logs", rows)
        measure(f"{rows:,} rows of {rows // 5:,} users", flags, folder / "run")
        if rows == sizes[0]:
            untimed = [flag for flag in flags if not flag.startswith("--time")]
            hashed = [*flags, "--user=user_id:hashed", "--gin_param=Preparation.hash_buckets=20000000"]
            measure("the same without times", untimed, folder / "run")
            measure("the same with users in 20 million buckets", hashed, folder / "run")
            measure("those buckets with embeddings (`--method=paper`)", [*hashed, "--method=paper"], folder / "run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000, 50_000_000])
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().rows)
