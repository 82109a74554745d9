#!/usr/bin/env python3
"""Times Strata and llama.cpp on one GGUF file, in turns, and prints the ratios with their ranges over the rounds.

In each round both read and are fed the same new documents. llama.cpp gets its best settings, even if those for prompts
and for decode differ. Needs llama-cpp-python, or for the CPU a llama-bench program, which draws tokens of its own.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from llama_process import PATIENCE, Document, Failure, Placement, Rates, Setting
from machine import available_bytes, bytes_from_disks, disk_rate, leaving_available
from peer import SHORT_PROMPT, Choices, Peer
from records import Records, read, table
from serving import post, server

# The start of a reply, in tokens.
OPENING = 24
# What a PC with 32 GB has available.
LITTLE_RAM_MIB = 28 << 10
# Of llama.cpp with a mapped file, where each trial takes minutes. A cache that does not fit is made smaller.
MAPPED_SETTING = Setting(batch=4096, threads=8, cache_mib=7168, cpu_share=0.5)


@dataclass(frozen=True)
class Setup:
    """What both engines get. Decode is compared after the first prompt."""

    prompts: list[int]
    threads: int
    kernels: str | None = None
    sms: int | None = None
    budget_mib: int | None = None


class Comparison:
    def __init__(self, options: argparse.Namespace, records: Records) -> None:
        self.options, self.records = options, records

    def output_of(self, command: list[object]) -> str:
        words = [str(word) for word in command]
        read_before = bytes_from_disks()
        done = subprocess.run(words, capture_output=True, text=True, check=False, timeout=4 * PATIENCE)
        if done.returncode:
            raise Failure(f"{words[0]} failed: {done.stderr.strip()[-400:]}")
        log, output = done.stderr.splitlines()[-20:], json.loads(done.stdout or "null")
        self.records.note(command=words, log=log, output=output, bytes_from_disks=bytes_from_disks() - read_before)
        return done.stdout

    def engine_flags(self, setup: Setup) -> list[str]:
        flags = {"model": self.options.model, "backend": self.options.backend, "threads": setup.threads}
        flags |= {"kernels": setup.kernels, "sm-budget": setup.sms, "vram-budget-mib": setup.budget_mib}
        return [*(f"--{name}={value}" for name, value in flags.items() if value), *self.options.flags]

    def bench_command(self, setup: Setup, rounds: range) -> list[object]:
        """Round N has document N + 1 of each length, and the one before it warms up."""
        sizes = ["--prompts", ",".join(map(str, setup.prompts)), "--decode", self.options.decode]
        runs = ["--runs", len(rounds), "--first-document", rounds.start]
        return [self.options.strata, "bench", *self.engine_flags(setup), *sizes, *runs]

    def bench(self, setup: Setup, rounds: range, *flags: object) -> list[list[Any]]:
        """The runs of each case."""
        report = json.loads(self.output_of([*self.bench_command(setup, rounds), "--json", *flags]))
        return [row["runs"] for row in report["rows"]]

    def documents(self, setup: Setup) -> dict[int, list[Document]]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokens.jsonl")
            self.output_of([*self.bench_command(setup, range(self.options.rounds)), "--save-tokens", path])
            documents = [Document(**line) for line in read(path)]
        return {length: list(group) for length, group in groupby(documents, lambda document: len(document.prompt))}

    def note_rates(self, side: str, setup: Setup, length: int, rounds: range, rates: list[Rates]) -> None:
        if any(prompts := [rate.prompt for rate in rates]):
            self.records.measured(f"prompt of {length}, over llama.cpp", side, rounds.start, prompts)
        if length == setup.prompts[0] and any(decodes := [rate.decode for rate in rates]):
            self.records.measured(f"decode after {length}, over llama.cpp", side, rounds.start, decodes)

    def time_strata(self, setup: Setup, rounds: range) -> list[Rates]:
        """Returns the rates of the first length."""
        cases = [[Rates(run["prompt_tps"], run["decode_tps"]) for run in runs] for runs in self.bench(setup, rounds)]
        for length, rates in zip(setup.prompts, cases, strict=True):
            self.note_rates("strata", setup, length, rounds, rates)
        return cases[0]

    def time_drafts(self, setup: Setup, plain: list[Rates]) -> None:
        """The same documents once more, in one load."""
        flags = ["--mtp", self.options.mtp, "--draft-acceptance", self.options.acceptance]
        [runs] = self.bench(replace(setup, prompts=setup.prompts[:1]), range(len(plain)), *flags)
        metric = f"decode with drafts at a simulated acceptance of {self.options.acceptance}, over plain decode"
        self.records.measured(metric, "strata", 0, [run["decode_tps"] for run in runs])
        self.records.measured(metric, "baseline", 0, [rates.decode for rates in plain])

    def time_peer(self, setup: Setup, rounds: range, peer: Peer, documents: dict[int, list[Document]]) -> None:
        for length in setup.prompts:
            own = documents[length][rounds.start : rounds.stop + 1]
            # A short prompt gains from the experts that the last reply has left in the cache.
            is_short = setup.budget_mib and length <= SHORT_PROMPT
            if length != setup.prompts[0]:
                own = [replace(document, decode=document.decode[: 32 if is_short else 0]) for document in own]
            self.note_rates(
                "baseline", setup, length, rounds, peer.time_cached(own) if is_short else peer.time_length(own)
            )
            if setup.budget_mib and length == setup.prompts[0] and not is_short:
                self.note_rates(
                    "baseline", setup, length, rounds, [Rates(0, rate.decode) for rate in peer.time_cached(own)]
                )

    def time_llama_bench(self, setup: Setup, rounds: range, program: Path) -> None:
        """llama-bench times a prompt and a decode apart; `-d` puts the prompt before the decode."""

        def best(*flags: object) -> float:
            common = [program, "-m", self.options.model, "-t", setup.threads, "-r", 1, "-fa", "0,1", "-o", "json"]
            return max(
                float(statistics.median(row["samples_ts"])) for row in json.loads(self.output_of([*common, *flags]))
            )

        batches, decode = ",".join(map(str, self.options.batches)), self.options.decode
        for length in setup.prompts:
            prompts = [best("-p", length, "-n", 0, "-ub", batches) for _ in rounds]
            decodes = [best("-p", 0, "-n", decode, "-d", length) if length == setup.prompts[0] else 0 for _ in rounds]
            self.note_rates("baseline", setup, length, rounds, list(map(Rates, prompts, decodes)))

    def against_peer(self, setup: Setup, package: Path, drafts: bool = False) -> None:
        """The turns go ABBA, and two turns in a row share one load."""
        options, documents = self.options, self.documents(setup)
        placement = Placement(package, options.model, options.backend != "cpu", setup.budget_mib)
        placement = replace(
            placement, resident_layers=options.resident_layers, sms=setup.sms, hold_sms=options.hold_sms
        )
        threads = [
            setup.threads,
            2 * setup.threads if 2 * setup.threads <= multiprocessing.cpu_count() else -(-setup.threads // 2),
        ]
        peer = Peer(placement, Choices(options.batches, threads, options.shares), self.records.note)
        turns = [(turn % 4 in (0, 3), turn // 2) for turn in range(2 * options.rounds)]
        plain: list[Rates] = []
        try:
            for is_ours, group in groupby(turns, lambda turn: turn[0]):
                indices = [index for _, index in group]
                rounds = range(indices[0], indices[-1] + 1)
                if is_ours:
                    if not has_room_for(options.model, setup):
                        peer.unload()
                    plain += self.time_strata(setup, rounds)
                elif package.is_file():
                    self.time_llama_bench(setup, rounds, package)
                else:
                    self.guarded(self.time_peer, setup, rounds, peer, documents)
        finally:
            peer.unload()
        if drafts:
            self.time_drafts(setup, plain)

    def passes(self, setup: Setup) -> None:
        counts = [1, 4, 8]
        cases = self.bench(setup, range(self.options.rounds), "--rows", ",".join(map(str, counts)))
        times = [
            [1e6 * self.options.decode / run["decode_passes"] / run["decode_tps"] for run in runs] for runs in cases
        ]
        for count, own in zip(counts[1:], times[1:], strict=True):
            for side, values in ("strata", own), ("baseline", times[0]):
                self.records.measured(f"microseconds of a pass of {count} rows, over one row", side, 0, values)

    def warm_start(self, setup: Setup) -> None:
        """Steady decode is the second of two more replies to the same prompt, which the server then has cached."""
        [(length, documents)] = self.documents(setup).items()
        flags = [*self.engine_flags(setup), "--spec=1", f"--max-context={length + max(self.options.decode, 64) + 1}"]
        with server(self.options.strata, flags) as url:

            def rate(prompt: list[int], tokens: int) -> float:
                # The first token counts as the prompt's.
                request = {"prompt": prompt, "max_tokens": tokens + 1, "ignore_eos": True, "temperature": 1.0}
                reply = post(f"{url}/v1/completions", request)
                self.records.note(timings=reply["timings"], strata=reply.get("strata"))
                return float(reply["timings"]["predicted_per_second"])

            rate(documents[0].prompt[:4096], OPENING)
            metric = f"the {OPENING} tokens after a prompt of {length}, over steady decode, through the server"
            for index, document in enumerate(documents[1:]):
                opening, _, steady = (rate(document.prompt, tokens) for tokens in [OPENING, 64, self.options.decode])
                self.records.measured(metric, "strata", index, [opening])
                self.records.measured(metric, "baseline", index, [steady])

    def note_cases(self, name: str, side: str, setup: Setup, cases: list[list[Any]]) -> None:
        for length, runs in zip(setup.prompts, cases, strict=True):
            self.records.measured(f"prompt of {length}, {name}", side, 0, [run["prompt_tps"] for run in runs])
            self.records.measured(f"decode after {length}, {name}", side, 0, [run["decode_tps"] for run in runs])

    def little_ram(self, setup: Setup) -> None:
        """Each side has one load, on the same documents."""
        rounds, short = range(self.options.rounds), replace(setup, prompts=setup.prompts[:1])
        warm, cold = "over ample RAM", "with the n-gram table cold, over ample RAM"
        ample = self.bench(setup, rounds)
        self.note_cases(warm, "baseline", setup, ample)
        self.note_cases(cold, "baseline", short, ample[:1])
        with leaving_available(LITTLE_RAM_MIB, self.options.model):
            self.records.note(available_bytes=available_bytes(), disk_bytes_per_s=disk_rate(self.options.model))
            self.note_cases(warm, "strata", setup, self.bench(setup, rounds))
            self.note_cases(cold, "strata", short, self.bench(short, rounds, "--cold-table"))

    def little_ram_against_peer(self, setup: Setup) -> None:
        """Each engine has one load. llama.cpp warms up on one token, since RAM cannot keep what it reads."""
        options, rounds, [length] = self.options, range(self.options.rounds), setup.prompts
        warm_up, *documents = self.documents(setup)[length]
        placement = Placement(options.peer, options.model, True, setup.budget_mib, 0, setup.sms, options.hold_sms, True)
        peer = Peer(placement, Choices([], [], []), self.records.note)
        with leaving_available(LITTLE_RAM_MIB, options.model):
            self.records.note(available_bytes=available_bytes(), disk_bytes_per_s=disk_rate(options.model))
            self.time_strata(setup, rounds)
            try:
                _, rates = peer.fitted(MAPPED_SETTING, [Document(warm_up.prompt[:1], []), *documents])
            finally:
                peer.unload()
        self.note_rates("baseline", setup, length, rounds, rates[1:])

    def split(self, setup: Setup) -> None:
        """Each side has one load, on the same documents. The budgets are for each part."""
        for side, cards in ("baseline", "0"), ("strata", "0,0"):
            cases = self.bench(setup, range(self.options.rounds), f"--gpu={cards}")
            self.note_cases("two parts over one", side, setup, cases)

    def guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        """What fails is recorded, and the rest still runs."""
        try:
            work(*arguments)
        except (Failure, OSError, subprocess.SubprocessError, StopIteration) as error:
            self.records.note(failed=str(error) or "the server did not start")


def has_room_for(model: Path, setup: Setup) -> bool:
    """Whether Strata can load while llama.cpp is loaded. Within a budget each holds the experts in RAM."""
    return bool(setup.budget_mib) and available_bytes() > model.stat().st_size


def named_rows(comparison: Comparison, options: argparse.Namespace) -> dict[str, Callable[[], None]]:
    stand_in = Setup([4096, 512, 32768], 8, "matrix", 48, 12288)
    larger_card = replace(stand_in, prompts=[4096, 32768], budget_mib=16384)
    whole_card = Setup([4096], options.threads)
    given = Setup(options.prompts, options.threads, None, options.sm_budget, options.vram_budget_mib)
    return {
        "stand-in": lambda: comparison.against_peer(stand_in, options.peer, bool(options.mtp)),
        "passes": lambda: comparison.passes(replace(stand_in, prompts=[4096], budget_mib=None)),
        "warm-start": lambda: comparison.warm_start(replace(stand_in, prompts=[32768])),
        "turing": lambda: comparison.against_peer(replace(whole_card, kernels="turing"), options.peer),
        "portable": lambda: comparison.against_peer(replace(whole_card, kernels="portable"), options.dot_peer),
        "little-ram": lambda: comparison.little_ram(larger_card),
        "little-ram-peer": lambda: comparison.little_ram_against_peer(replace(larger_card, prompts=[4096])),
        "split": lambda: comparison.split(replace(stand_in, prompts=[4096, 32768])),
        "given": lambda: comparison.against_peer(given, options.peer, bool(options.mtp)),
        "given-passes": lambda: comparison.passes(replace(given, prompts=given.prompts[:1])),
        "given-warm-start": lambda: comparison.warm_start(replace(given, prompts=given.prompts[:1])),
    }


def parse() -> argparse.Namespace:
    def numbers(text: str) -> list[int]:
        return list(dict.fromkeys(int(number) for number in text.split(",")))

    def existing(text: str) -> Path:
        if not Path(text).exists():
            raise argparse.ArgumentTypeError(f"{text} does not exist")
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("model", type=existing, help="a GGUF file, or the raw output of a run, to print its table again")
    add("--rows", type=lambda text: text.split(","), default=["given"], help=ROWS_HELP)
    add("--raw", type=Path, help="a new file, which gets every measurement and log as JSON Lines")
    add("--peer", type=existing, help="llama-bench, or the folder that holds llama_cpp")
    add("--dot-peer", type=existing, help="for the row portable: a build whose quantized products use dp4a")
    add("--hold-sms", type=existing, help="the library built from hold_sms.c")
    add("--mtp", type=existing, help="a file with the draft block, to time drafts too")
    add("--acceptance", type=float, default=0.7, help="the probability that a draft stands")
    add("--strata", default="strata", help="the program")
    add("--flag", dest="flags", action="append", default=[], help="for Strata, such as --flag=--kv=int8")
    add("--backend", default="cuda", help="Strata's")
    add("--decode", type=int, default=128, help="tokens")
    add("--rounds", type=int, default=3, help="each has one run of each engine")
    add("--batches", type=numbers, default=[2048, 4096, 6144, 8192], help="llama.cpp's, to choose from")
    add("--shares", type=float, nargs="+", default=[0, 0.5, 0.95], help="of misses, for llama.cpp's CPU")
    add("--resident-layers", type=int, default=0, help="layers whose experts llama.cpp keeps in VRAM, within a budget")
    add("--prompts", type=numbers, default=[4096, 32768], help="for the given rows")
    add("--threads", type=int, default=multiprocessing.cpu_count(), help="for the given rows and the whole card")
    add("--sm-budget", type=int, help="for the given rows")
    add("--vram-budget-mib", type=int, help="for the given rows; nothing else may use the first card")
    options = parser.parse_args()
    if options.model.suffix == ".jsonl":
        return options

    rows = set(options.rows)
    has_budget = "stand-in" in rows or ("given" in rows and options.vram_budget_mib)
    needs = {"peer": rows & {"stand-in", "turing", "little-ram-peer", "given"}, "dot_peer": "portable" in rows}
    needs["hold_sms"] = rows & {"stand-in", "little-ram-peer"} or ("given" in rows and options.sm_budget)
    for name in (name for name, is_needed in needs.items() if is_needed and not getattr(options, name)):
        parser.error(f"these rows need --{name.replace('_', '-')}")
    if has_budget and (options.peer.is_file() or options.backend != "cuda"):
        parser.error("a VRAM budget needs --backend cuda, and llama-cpp-python as the peer")
    if min(options.rounds, options.decode) < 1:
        parser.error("--rounds and --decode must be at least 1")
    if options.raw and options.raw.exists():
        parser.error(f"{options.raw} exists; choose another name for --raw")
    return options


ROWS_HELP = """a list from: stand-in (48 SMs, the matrix tier, 12,288 MiB and 8 threads), passes (of 4 and 8 rows,
resident on 48 SMs), warm-start (the stand-in's server after a long prompt), turing and portable (those tiers, resident
on the whole card), little-ram and little-ram-peer (16,384 MiB, with all but 28 GiB of RAM held; the model must be on a
disk), split (two stand-ins on one card); and given, given-passes and given-warm-start, which take the flags
below instead"""


def main() -> None:
    options = parse()
    if options.model.suffix == ".jsonl":
        print(table(read(options.model)))
        return
    paths = [options.model, options.peer, options.mtp, Path(options.strata), Path(tempfile.gettempdir(), "file")]
    records = Records(options.raw, [path.parent for path in paths if path])
    comparison = Comparison(options, records)
    rows = named_rows(comparison, options)
    if unknown := [name for name in options.rows if name not in rows]:
        raise SystemExit(f"unknown row {unknown[0]!r}; choose from {', '.join(rows)}")
    try:
        for name in options.rows:
            records.row = name
            comparison.guarded(rows[name])
    finally:
        print(table(records.all))
    raise SystemExit(int(any("failed" in record for record in records.all)))


if __name__ == "__main__":
    main()
