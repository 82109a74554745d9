"""Reads and takes a Linux machine's RAM, and counts what its disks deliver."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

PIECE_BYTES = 256 << 20
READ_BYTES = 1 << 20
THREADS = 16


def counter(file: str, name: str) -> int:
    """A count of KiB in a file of /proc, in bytes. It is 0 where there is no such file."""
    lines = Path(file).read_text().splitlines() if Path(file).exists() else []
    return next((1024 * int(line.split()[1]) for line in lines if line.split()[0] == name), 0)


def available_bytes() -> int:
    return counter("/proc/meminfo", "MemAvailable:")


def bytes_from_disks() -> int:
    """Since the machine started, for all programs."""
    return counter("/proc/vmstat", "pgpgin")


@contextmanager
def leaving_available(mib: int, model: Path) -> Iterator[None]:
    """Holds all other RAM, and drops the model from the system's cache. Swap would give the RAM back."""

    def hold(_: int) -> int:
        piece = os.memfd_create("held")
        os.posix_fallocate(piece, 0, PIECE_BYTES)
        return piece

    forget(model)
    with ThreadPoolExecutor(THREADS) as pool:
        pieces = list(pool.map(hold, range(-((mib << 20) - available_bytes()) // PIECE_BYTES)))
    try:
        yield
    finally:
        for piece in pieces:
            os.close(piece)


def forget(model: Path) -> None:
    with model.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(model: Path) -> float:
    """Bytes a second, in scattered reads of a file that the system has not cached, with many in flight."""
    with model.open("rb") as file, ThreadPoolExecutor(THREADS) as pool:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        size, began = model.stat().st_size, time.perf_counter()
        starts = range(0, size, max(size // 2048, READ_BYTES))
        read = sum(pool.map(lambda start: len(os.pread(file.fileno(), READ_BYTES, start)), starts))
        return read / (time.perf_counter() - began)
