#!/usr/bin/env python3
"""Times Strata and llama.cpp on one GGUF file, in turns, and prints the ratios with their ranges over the rounds.

Both read random tokens, are fed random tokens in decode, and drop a run that warms up. llama.cpp gets its best prompt
rate and its best decode rate among the batch sizes, even if they come from different ones. Needs llama-cpp-python, or
for the CPU a llama-bench program.
"""

import argparse
import importlib
import json
import multiprocessing
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Rates:
    """Tokens per second."""

    prompt: float
    decode: float


def best(candidates: list[Rates]) -> Rates:
    return Rates(max(rates.prompt for rates in candidates), max(rates.decode for rates in candidates))


def output_of(command: list[object]) -> Any:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr.strip()[-400:]}")
    return json.loads(done.stdout)


def time_strata(options: argparse.Namespace) -> dict[int, Rates]:
    lengths = ",".join(map(str, options.prompts))
    sizes = ["--prompts", lengths, "--decode", options.decode, "--runs", options.runs, "--threads", options.threads]
    report = output_of(
        [options.strata, "bench", "--model", options.model, "--backend", options.backend, "--json", *sizes]
    )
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


def time_context(llama: Any, context: Any, vocabulary: int, length: int, options: argparse.Namespace) -> Rates:
    def step(tokens: Any, count: int) -> None:
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, count)):
            raise SystemExit("llama.cpp could not run a batch")
        llama.llama_get_logits_ith(context, -1)  # waits for the result

    def draw(count: int) -> Any:
        return (llama.llama_token * count)(*random.choices(range(vocabulary), k=count))

    runs = []
    for _ in range(options.runs + 1):
        prompt, feed = draw(length), [draw(1) for _ in range(options.decode)]
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        began = time.perf_counter()
        step(prompt, length)
        turned = time.perf_counter()
        for token in feed:
            step(token, 1)
        runs.append(Rates(length / (turned - began), options.decode / (time.perf_counter() - turned)))
    return Rates(statistics.median(run.prompt for run in runs[1:]), statistics.median(run.decode for run in runs[1:]))


def time_llama_package(options: argparse.Namespace) -> dict[int, Rates]:
    sys.path.insert(0, str(options.peer))
    llama = importlib.import_module("llama_cpp")
    silence = llama.llama_log_callback(lambda *_: None)
    llama.llama_log_set(silence, None)
    llama.llama_backend_init()
    loading = llama.llama_model_default_params()
    loading.n_gpu_layers = 0 if options.backend == "cpu" else 999
    model = llama.llama_model_load_from_file(bytes(options.model), loading)
    if not model:
        raise SystemExit(f"{options.model}: llama.cpp could not load it")
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    rates = {}
    for length in options.prompts:
        candidates = []
        for batch in sorted({min(batch, length) for batch in options.batches}):
            settings = llama.llama_context_default_params()
            settings.n_ctx = settings.n_batch = length + options.decode
            settings.n_ubatch, settings.n_outputs_max = batch, 1
            settings.n_threads = settings.n_threads_batch = options.threads
            context = llama.llama_init_from_model(model, settings)
            if not context:
                raise SystemExit(f"llama.cpp could not make a context for {length} tokens in batches of {batch}")
            candidates.append(time_context(llama, context, vocabulary, length, options))
            llama.llama_free(context)
            print(f"llama.cpp, {length} tokens in batches of {batch}: {candidates[-1]}", file=sys.stderr)
        rates[length] = best(candidates)
    return rates


def time_peer(options: argparse.Namespace) -> dict[int, Rates]:
    if options.peer.is_file():
        return time_llama_bench(options)
    # A process of its own gives the card back when it ends.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(time_llama_package, options).result()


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
    options = parser.parse_args()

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
            ratios = [mine / other for mine, other in zip(own, peer, strict=True)]
            medians = f"{statistics.median(own):9.1f} {statistics.median(peer):9.1f} {statistics.median(ratios):6.2f}"
            print(f"{length:7} {phase:7} {medians}  {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
