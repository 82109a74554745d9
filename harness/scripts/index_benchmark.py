#!/usr/bin/env python3
"""Times `strata-bench index` over 1,000 and 10,000 copies of one result folder, on Linux."""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

RUNS = 3


def measure(binary: Path, results: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak resident MB of one run."""
    start = time.perf_counter()
    child = subprocess.Popen([binary, "index", results], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        raise SystemExit("index failed")
    wall_s = time.perf_counter() - start
    return wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of strata-bench")
    parser.add_argument("folder", type=Path, help="the result folder to copy")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        original = Path(scratch, "original")
        shutil.copytree(arguments.folder, original)
        results = Path(scratch, "bench", "results")
        for first, count in [(0, 1_000), (1_000, 10_000)]:
            for number in range(first, count):
                copy = results / f"copy-{number}"
                shutil.copytree(original, copy, copy_function=os.link)
            runs = sorted(measure(arguments.binary, results) for _ in range(RUNS))
            wall_s, cpu_s, peak_mb = runs[RUNS // 2]
            print(f"{count}: {wall_s:.2f} s, {cpu_s:.2f} s of CPU, {peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
