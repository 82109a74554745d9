#!/usr/bin/env python3
"""Times Strata and llama.cpp on one GGUF file, in turns, and prints the ratios with their ranges over the rounds.

Both read random tokens, are fed random tokens in decode, and drop a run that warms up. llama.cpp gets its best prompt
rate and its best decode rate among the settings, even if they come from different ones. Needs llama-cpp-python, or
for the CPU a llama-bench program.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from peer import Rates, best_rates


def output_of(command: list[object]) -> Any:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr.strip()[-400:]}")
    return json.loads(done.stdout)


def time_strata(options: argparse.Namespace) -> dict[int, Rates]:
    lengths = ",".join(map(str, options.prompts))
    sizes = ["--prompts", lengths, "--decode", options.decode, "--runs", options.runs, "--threads", options.threads]
    flags = ["--backend", options.backend, *sizes]
    flags += ["--vram-budget-mib", options.vram_budget_mib] if options.vram_budget_mib else []
    report = output_of([options.strata, "bench", "--model", options.model, "--json", *flags])
    print(f"Strata: loaded in {report['load_s']:.1f} s", file=sys.stderr)
    return {row["prompt_tokens"]: Rates(row["prompt_tps"], row["decode_tps"]) for row in report["rows"]}


def time_llama_bench(options: argparse.Namespace) -> dict[int, Rates]:
    """llama-bench times a prompt and a decode apart; `-d` puts the prompt before the decode."""
    common = [options.peer, "-m", options.model, "-t", options.threads, "-r", options.runs, "-fa", "0,1", "-o", "json"]
    batches = ",".join(map(str, options.batches))
    rates = {}
    for length in options.prompts:
        prompts = output_of([*common, "-p", length, "-n", 0, "-ub", batches])
        decodes = output_of([*common, "-p", 0, "-n", options.decode, "-d", length])
        rates[length] = Rates(
            *(max(statistics.median(row["samples_ts"]) for row in rows) for rows in (prompts, decodes))
        )
    return rates


def time_peer(options: argparse.Namespace) -> dict[int, Rates]:
    if options.peer.is_file():
        return time_llama_bench(options)
    # A process of its own gives the card back when it ends.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(best_rates, options).result()


def main() -> None:
    def numbers(text: str) -> list[int]:
        return [int(number) for number in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", type=Path, required=True, help="llama-bench, or the folder that holds llama_cpp")
    parser.add_argument("--strata", default="strata")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--prompts", type=numbers, default=[4096, 32768])
    parser.add_argument("--batches", type=numbers, default=[2048, 4096, 8192], help="llama.cpp's, to choose from")
    parser.add_argument("--decode", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--vram-budget-mib", type=int, help="experts stay in RAM; nothing else may use the first card")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0, 0.5, 0.95], help="of misses, for llama.cpp's CPU"
    )
    options = parser.parse_args()
    if options.vram_budget_mib and (options.peer.is_file() or options.backend != "cuda"):
        parser.error("--vram-budget-mib needs --backend cuda, and llama-cpp-python as the peer")

    ours, theirs = [], []
    for turn in range(2 * options.rounds):
        if turn % 4 in (0, 3):
            ours.append(time_strata(options))
            print(f"Strata: {ours[-1]}", file=sys.stderr)
        else:
            theirs.append(time_peer(options))
    print(f"{'tokens':>7} {'':7} {'Strata':>9} {'llama.cpp':>9} {'ratio':>6}  range")
    for length in options.prompts:
        for phase in ("prompt", "decode"):
            own, peer = ([getattr(rates[length], phase) for rates in rounds] for rounds in (ours, theirs))
            if not all(peer):
                print(f"{length:7} {phase:7} {statistics.median(own):9.1f}  no setting of llama.cpp fits")
                continue
            ratios = [mine / other for mine, other in zip(own, peer, strict=True)]
            medians = f"{statistics.median(own):9.1f} {statistics.median(peer):9.1f} {statistics.median(ratios):6.2f}"
            print(f"{length:7} {phase:7} {medians}  {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
