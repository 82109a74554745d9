"""What the scripts that time a server share."""

import json
import random
import statistics
import subprocess
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def server(strata: str, flags: list[str]) -> Iterator[str]:
    """Gives its URL, once it has loaded."""
    command = [strata, "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            url = next(line.split()[-1] for line in process.stderr if "listening on" in line)
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield url
        finally:
            process.terminate()


def post(url: str, request: dict[str, Any]) -> Any:
    with urllib.request.urlopen(url, json.dumps(request).encode()) as response:
        return json.load(response)


def mean_ratio(ratios: list[float]) -> str:
    """The geometric mean, with the middle 95% of those of 2,000 resamplings."""
    draws = random.Random(0)
    means = [statistics.geometric_mean(draws.choices(ratios, k=len(ratios))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(means, n=40)
    return f"{statistics.geometric_mean(ratios):.3f} ({low:.3f} to {high:.3f})"
