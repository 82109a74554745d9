"""Measures a server's rates over those of `strata bench`.

    python server_speed.py STRATA PROMPTS ROUNDS [ENGINE FLAGS...]

Both stay loaded and take turns, so that what else the machine does slows both alike. There must be memory for both.
"""

import random
import signal
import statistics
import subprocess
import sys
from collections.abc import Generator
from contextlib import closing

from serving import mean_ratio, post, server

DECODE = 128
# Ordinary tokens in every vocabulary that has been timed.
TOKENS = range(1000, 40_000)

Rates = tuple[float, float]


def served(url: str, length: int) -> Rates:
    prompt = random.choices(TOKENS, k=length)
    # The first token counts as the prompt's.
    request = {"prompt": prompt, "max_tokens": DECODE + 1, "ignore_eos": True, "temperature": 0.7, "top_p": 0.9}
    timings = post(f"{url}/v1/completions", request)["timings"]
    return timings["prompt_per_second"], timings["predicted_per_second"]


def benched(strata: str, flags: list[str], lengths: list[int]) -> Generator[Rates, None, None]:
    """The process is stopped after each row, which catches it in the next row's warm-up."""
    command = [strata, "bench", "--prompts", ",".join(map(str, lengths)), "--decode", str(DECODE), "--runs", "1"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            for row in (line.split() for line in process.stdout if line.split()[0].isdigit()):
                process.send_signal(signal.SIGSTOP)
                yield float(row[1]), float(row[4])
                process.send_signal(signal.SIGCONT)
        finally:
            process.kill()


def main() -> None:
    strata, prompts, count, *flags = sys.argv[1:]
    lengths, rounds = [int(length) for length in prompts.split(",")], int(count)
    turns = [length for length in lengths for _ in range(rounds)]
    with server(strata, [*flags, "--spec", "1"]) as url, closing(benched(strata, flags, turns)) as bench:
        for length in lengths:
            served(url, length)
            pairs = [(next(bench), served(url, length)) for _ in range(rounds)]
            for part, name in enumerate(["prompt", "decode"]):
                raw, through = ([pair[side][part] for pair in pairs] for side in (0, 1))
                ratios = [b / a for a, b in zip(raw, through, strict=True)]
                print(
                    f"{length} tokens, {name}: server {statistics.median(through):.1f} tok/s,"
                    f" bench {statistics.median(raw):.1f}; ratio {mean_ratio(ratios)}"
                )


if __name__ == "__main__":
    main()
