"""Runs llama.cpp, through the llama-cpp-python package, in a process that keeps one model loaded.

A process of its own can have a library preloaded, may crash without harm, and gives the card back when it ends.
"""

import ctypes
import importlib
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# No load or trial takes this many seconds, unless it hangs.
PATIENCE = 300


@dataclass(frozen=True)
class Placement:
    """What is fixed when the model loads."""

    package: Path
    model: Path
    on_card: bool
    # With a budget, the experts stay in pinned RAM, except those of the first `resident_layers`.
    budget_mib: int | None = None
    resident_layers: int = 0
    sms: int | None = None
    hold_sms: Path | None = None
    # The experts stay in the mapped file instead, as they must where RAM cannot hold them.
    is_mapped: bool = False


@dataclass(frozen=True)
class Setting:
    """What a context is made with."""

    batch: int
    threads: int
    cache_mib: int = 0
    cpu_share: float = 0.0


@dataclass(frozen=True)
class Document:
    prompt: list[int]
    decode: list[int]


@dataclass(frozen=True)
class Rates:
    """Tokens per second."""

    prompt: float
    decode: float


@dataclass(frozen=True)
class Trial:
    """A rate for each document, or for none if the setting does not fit. VRAM is known only with a budget."""

    rates: list[Rates]
    used_mib: int


class Failure(Exception):
    """An engine has crashed, hung or refused."""


class Loaded:
    def __init__(self, placement: Placement) -> None:
        sys.path.insert(0, str(placement.package))
        self.placement, self.llama = placement, importlib.import_module("llama_cpp")
        errors_only = 4
        self.log = self.llama.llama_log_callback(lambda level, text, _: level == errors_only and os.write(2, text))
        self.llama.llama_log_set(self.log, None)
        self.llama.llama_backend_init()
        loading = self.llama.llama_model_default_params()
        loading.n_gpu_layers = 999 if placement.on_card else 0
        if placement.budget_mib:
            ggml = ctypes.CDLL(str(placement.package / "llama_cpp" / "lib" / "libggml-base.so"))
            ggml.ggml_backend_cpu_buffer_type.restype = ctypes.c_void_p
            resident = "|".join(map(str, range(placement.resident_layers)))
            # A pattern with its kind of buffer, then the list's end. Unless the file is mapped, that buffer is pinned.
            pattern = ctypes.create_string_buffer(rf"blk\.(?!({resident})\.)\d+\.ffn_.*_exps".encode())
            overrides = (ctypes.c_void_p * 4)(ctypes.addressof(pattern), ggml.ggml_backend_cpu_buffer_type())
            self.overrides = (pattern, overrides)
            loading.tensor_buft_overrides = ctypes.addressof(overrides)
            if not placement.is_mapped:
                loading.load_mode = 0
        self.model = self.llama.llama_model_load_from_file(bytes(placement.model), loading)
        if not self.model:
            raise SystemExit(f"{placement.model}: llama.cpp could not load it")

    def used_mib(self) -> int:
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.check_output(query)) if self.placement.budget_mib else 0

    @contextmanager
    def context(self, setting: Setting, tokens: int) -> Iterator[Any]:
        chosen = self.llama.llama_context_default_params()
        chosen.n_ctx = chosen.n_batch = tokens
        chosen.n_ubatch, chosen.n_outputs_max = setting.batch, 1
        chosen.n_threads = chosen.n_threads_batch = setting.threads
        chosen.moe_cache_size, chosen.moe_cache_cpu_share = setting.cache_mib << 20, setting.cpu_share
        context = self.llama.llama_init_from_model(self.model, chosen)
        try:
            yield context
        finally:
            if context:
                self.llama.llama_free(context)

    def run(self, context: Any, document: Document) -> Rates:
        def step(tokens: Any) -> None:
            if self.llama.llama_decode(context, self.llama.llama_batch_get_one(tokens, len(tokens))):
                raise SystemExit("llama.cpp could not run a batch")
            self.llama.llama_get_logits_ith(context, -1)  # waits for the result

        batches = [document.prompt, *([token] for token in document.decode)]
        prompt, *feed = ((self.llama.llama_token * len(batch))(*batch) for batch in batches)
        self.llama.llama_memory_clear(self.llama.llama_get_memory(context), False)
        began = time.perf_counter()
        step(prompt)
        turned = time.perf_counter()
        for token in feed:
            step(token)
        return Rates(len(prompt) / (turned - began), len(feed) / (time.perf_counter() - turned) if feed else 0)

    def trial(self, setting: Setting, documents: list[Document]) -> Trial:
        rates, budget = [], self.placement.budget_mib or 0
        with self.context(setting, max(len(each.prompt) + len(each.decode) for each in documents)) as context:
            if not context:
                return Trial([], 0)
            # A context grows as it runs. If the first document fits, the others count, whatever they take.
            if (used := self.used_mib()) <= budget:
                first, used = self.run(context, documents[0]), self.used_mib()
                if used <= budget:
                    rates = [first, *(self.run(context, document) for document in documents[1:])]
                    used = self.used_mib()
        if rates and self.placement.sms and not ctypes.c_int.in_dll(ctypes.CDLL(None), "held_streams").value:
            raise SystemExit("llama.cpp made its streams past hold_sms, so it had the whole card")
        return Trial(rates, used)


def serve(placement: Placement, parent: Connection) -> None:
    # nvidia-smi needs no holding.
    os.environ.pop("LD_PRELOAD", None)
    loaded = Loaded(placement)
    parent.send(None)
    while True:
        parent.send(loaded.trial(*parent.recv()))


class LlamaProcess:
    def __init__(self, placement: Placement) -> None:
        spawning, before = multiprocessing.get_context("spawn"), dict(os.environ)
        self.pipe, other_end = spawning.Pipe()
        self.process = spawning.Process(target=serve, args=(placement, other_end), daemon=True)
        if placement.sms:
            os.environ.update(LD_PRELOAD=str(placement.hold_sms), HOLD_SMS=str(placement.sms))
        try:
            self.process.start()
        finally:
            os.environ.clear()
            os.environ.update(before)
        other_end.close()
        self.receive()

    def receive(self) -> Any:
        try:
            if self.pipe.poll(PATIENCE):
                return self.pipe.recv()
            cause = f"gave no answer in {PATIENCE} s"
        except (EOFError, OSError):
            self.process.join()
            cause = f"ended with exit code {self.process.exitcode}"
        self.close()
        raise Failure(f"llama.cpp {cause}")

    def trial(self, setting: Setting, documents: list[Document]) -> Trial:
        """Runs the documents in one new context."""
        self.pipe.send((setting, documents))
        trial: Trial = self.receive()
        return trial

    def close(self) -> None:
        self.process.kill()
        self.process.join()
