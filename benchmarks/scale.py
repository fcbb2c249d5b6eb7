"""`prepare` and `predict` on the reference workload at several sizes."""

import argparse
import shutil
import tempfile
from pathlib import Path

from common import cctl, header, row, write_reference


def main(folder: Path, sizes: list[int]) -> None:
    flags = [*write_reference(folder / "logs", 2_000_000, 1_000_000), "--gin_file=reference"]
    cctl("train", *flags, f"--output_dir={folder}/cctl")
    header(["command", "rows", "seconds", "rows/s", "peak memory, GB"])
    for rows in sizes:
        flags = write_reference(logs := folder / "logs", rows, 1_000_000)
        both = f"--input={logs}/source.parquet,{logs}/target.parquet"
        for name, arguments in {
            "prepare": ["prepare", *flags, f"--output_dir={logs}/data"],
            "predict, to Parquet": ["predict", f"--model={folder}/cctl", both, f"--output={logs}/scores.parquet"],
            "predict, to CSV": ["predict", f"--model={folder}/cctl", both, f"--output={logs}/scores.csv"],
        }.items():
            timed = cctl(*arguments)
            row(name, f"{rows:,}", f"{timed.seconds:.1f}", f"{rows / timed.seconds:,.0f}", f"{timed.gigabytes:.2f}")
        shutil.rmtree(logs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000, 50_000_000])
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().rows)
