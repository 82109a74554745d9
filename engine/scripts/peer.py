"""Times llama.cpp through the llama-cpp-python package, for compare.py."""

import argparse
import ctypes
import importlib
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

# With experts in RAM, decode gets a prompt and batch this short, which leave the most VRAM for the cache.
SHORT_PROMPT = 512
TRIAL_CACHE_MIB, MARGIN_MIB = 2048, 32


@dataclass(frozen=True)
class Rates:
    """Tokens per second."""

    prompt: float
    decode: float


@dataclass(frozen=True)
class Setting:
    prompt: int
    decode: int
    batch: int
    threads: int
    cache_mib: int = 0
    cpu_share: float = 0.0


class NoRoom(Exception):
    """llama.cpp could not make a context."""


def used_vram_mib() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


class Peer:
    def __init__(self, options: argparse.Namespace) -> None:
        sys.path.insert(0, str(options.peer))
        self.options, self.llama = options, importlib.import_module("llama_cpp")
        self.silence = self.llama.llama_log_callback(lambda *_: None)
        self.llama.llama_log_set(self.silence, None)
        began = time.perf_counter()
        self.llama.llama_backend_init()
        loading = self.llama.llama_model_default_params()
        loading.n_gpu_layers = 0 if options.backend == "cpu" else 999
        if options.vram_budget_mib:
            ggml = ctypes.CDLL(str(Path(options.peer, "llama_cpp", "lib", "libggml-base.so")))
            ggml.ggml_backend_cpu_buffer_type.restype = ctypes.c_void_p
            # A pattern with its kind of buffer, then the list's end. Unless the file is mapped, that buffer is pinned.
            pattern = ctypes.create_string_buffer(rb"\.ffn_.*_exps")
            placement = (ctypes.c_void_p * 4)(ctypes.addressof(pattern), ggml.ggml_backend_cpu_buffer_type())
            self.placement = (pattern, placement)
            loading.tensor_buft_overrides, loading.load_mode = ctypes.addressof(placement), 0
        self.model = self.llama.llama_model_load_from_file(bytes(options.model), loading)
        if not self.model:
            raise SystemExit(f"{options.model}: llama.cpp could not load it")
        with suppress(NoRoom), self.context(Setting(options.prompts[0], 0, SHORT_PROMPT, options.threads)):
            print(f"llama.cpp: loaded, with a context, in {time.perf_counter() - began:.1f} s", file=sys.stderr)
        self.vocabulary = self.llama.llama_vocab_n_tokens(self.llama.llama_model_get_vocab(self.model))

    @contextmanager
    def context(self, setting: Setting) -> Iterator[Any]:
        chosen = self.llama.llama_context_default_params()
        chosen.n_ctx = chosen.n_batch = setting.prompt + self.options.decode
        chosen.n_ubatch, chosen.n_outputs_max = setting.batch, 1
        chosen.n_threads = chosen.n_threads_batch = setting.threads
        chosen.moe_cache_size, chosen.moe_cache_cpu_share = setting.cache_mib << 20, setting.cpu_share
        context = self.llama.llama_init_from_model(self.model, chosen)
        if not context:
            raise NoRoom
        try:
            yield context
        finally:
            self.llama.llama_free(context)

    def run(self, context: Any, prompt: int, decode: int) -> Rates:
        def draw(count: int) -> Any:
            return (self.llama.llama_token * count)(*random.choices(range(self.vocabulary), k=count))

        def step(tokens: Any) -> None:
            if self.llama.llama_decode(context, self.llama.llama_batch_get_one(tokens, len(tokens))):
                raise SystemExit("llama.cpp could not run a batch")
            self.llama.llama_get_logits_ith(context, -1)  # waits for the result

        tokens, feed = draw(prompt), [draw(1) for _ in range(decode)]
        self.llama.llama_memory_clear(self.llama.llama_get_memory(context), False)
        began = time.perf_counter()
        step(tokens)
        turned = time.perf_counter()
        for token in feed:
            step(token)
        return Rates(prompt / (turned - began), decode / (time.perf_counter() - turned))

    def time(self, setting: Setting) -> Rates:
        """A run that passes the budget is repeated with a smaller cache. A setting that cannot fit has rates of 0."""
        budget = self.options.vram_budget_mib
        try:
            with self.context(setting) as context:
                runs = [self.run(context, setting.prompt, setting.decode) for _ in range(self.options.runs + 1)][1:]
                used = used_vram_mib() if budget else 0
        except NoRoom:
            print(f"llama.cpp, {setting}: no context could be made", file=sys.stderr)
            return Rates(0, 0)
        rates = Rates(statistics.median(run.prompt for run in runs), statistics.median(run.decode for run in runs))
        print(f"llama.cpp, {setting}: {rates}" + (f" in {used} MiB" if budget else ""), file=sys.stderr)
        if budget and used > budget:
            smaller = setting.cache_mib - (used - budget) - MARGIN_MIB
            return self.time(replace(setting, cache_mib=smaller)) if smaller > 0 else Rates(0, 0)
        return rates

    def with_largest_cache(self, setting: Setting) -> Setting:
        for trial_mib in (TRIAL_CACHE_MIB, 0):
            with suppress(NoRoom), self.context(replace(setting, cache_mib=trial_mib)) as context:
                self.run(context, setting.batch, 2)
                spare = self.options.vram_budget_mib - used_vram_mib() - MARGIN_MIB
                return replace(setting, cache_mib=max(trial_mib + spare, 0))
        return setting

    def best_cached_decode(self) -> float:
        setting = self.with_largest_cache(
            Setting(SHORT_PROMPT, self.options.decode, SHORT_PROMPT, self.options.threads)
        )
        rate, share = max((self.time(replace(setting, cpu_share=share)).decode, share) for share in self.options.shares)
        fewer_threads = replace(setting, cpu_share=share, threads=max(setting.threads // 2, 1))
        return max(rate, self.time(fewer_threads).decode if share else 0)


def best_rates(options: argparse.Namespace) -> dict[int, Rates]:
    peer, cached = Peer(options), bool(options.vram_budget_mib)
    cached_decode = peer.best_cached_decode() if cached else 0
    best = {}
    for length in options.prompts:
        batches = sorted({min(batch, length) for batch in options.batches})
        settings = [Setting(length, 0 if cached else options.decode, batch, options.threads) for batch in batches]
        found = [peer.time(peer.with_largest_cache(setting) if cached else setting) for setting in settings]
        best[length] = Rates(
            max(rates.prompt for rates in found), max(cached_decode, *(rates.decode for rates in found))
        )
    return best
