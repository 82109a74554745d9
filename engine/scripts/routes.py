#!/usr/bin/env python3
"""KL divergence from Strata's f32 reference on one GGUF file, for each of Strata's routes and for llama.cpp.

By default, two sequences of 4,097 random tokens give 8,192 positions. Needs numpy, and llama-cpp-python unless
--no-peer is given.
"""

import argparse
import importlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import numpy.typing as npt
from serving import post, server

BATCH = 512
ROUTES = {
    "default": "",
    "int8": "--prompt-activations int8",
    "f16": "--prompt-activations f16",
    "hyper-connections as in the file": "--hyper-connections file",
    "plain experts": "--fused-experts off",
    "f16 route": "--prompt-gemm f16",
    "int8 KV": "--kv int8",
    "chunks of 333": "--prefill 333",
    "last 512 decoded": "--decode 512",
}


def log_softmax(logits: npt.NDArray[np.float32]) -> npt.NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def peer_kl(model: Path, sequences: list[list[int]], oracle: npt.NDArray[np.float32], on_gpu: bool) -> float:
    """`oracle` is [sequence, position, token]."""
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    llama = importlib.import_module("llama_cpp")
    llama.llama_backend_init()
    loading = llama.llama_model_default_params()
    loading.n_gpu_layers = 999 if on_gpu else 0
    weights = llama.llama_model_load_from_file(bytes(model), loading)
    settings = llama.llama_context_default_params()
    settings.n_ctx = positions = oracle.shape[1]
    settings.n_batch = settings.n_ubatch = step = BATCH
    settings.n_threads = settings.n_threads_batch = os.cpu_count()
    context = weights and llama.llama_init_from_model(weights, settings)
    if not context:
        raise SystemExit(f"{model}: llama.cpp could not load it")
    batch, total = llama.llama_batch_init(step, 0, 1), 0.0
    batch.n_tokens = step
    for tokens, expected in zip(sequences, oracle, strict=True):
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        for start in range(0, positions, step):
            for row in range(step):
                batch.token[row], batch.pos[row], batch.logits[row] = tokens[start + row], start + row, True
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            if llama.llama_decode(context, batch):
                raise SystemExit("llama_decode failed")
            found = log_softmax(np.ctypeslib.as_array(llama.llama_get_logits(context), (step, oracle.shape[2])))
            wanted = log_softmax(expected[start : start + step])
            total += float((np.exp(wanted) * (wanted - found)).sum())
    return total / (len(sequences) * int(positions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--strata", default="strata")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--vocabulary", type=int, default=1024, help="tokens are drawn from the first N")
    parser.add_argument("--positions", type=int, default=4096, help=f"of each sequence, a multiple of {BATCH}")
    parser.add_argument("--sequences", type=int, default=2)
    parser.add_argument("--text", type=Path, help="a text in place of random tokens, for a real model")
    parser.add_argument("--oracle", type=Path, help="the reference's logits, computed if the file does not exist")
    parser.add_argument("--oracle-flags", default="--backend reference", help="what computes them")
    parser.add_argument("--routes", nargs="*", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--flags", default="", help="for Strata on every route, as in --flags='--threads 4'")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    if args.positions < 1 or args.positions % BATCH:
        parser.error(f"--positions must be a multiple of {BATCH}")
    if args.sequences < 1:
        parser.error("--sequences must be at least 1")

    length = args.positions + 1
    if args.text:
        with server(args.strata, [f"--model={args.model}", "--backend=cpu"]) as url:
            tokens = post(f"{url}/tokenize", {"content": args.text.read_text(encoding="utf-8-sig")})["tokens"]
        if len(tokens) < args.sequences * length:
            parser.error(f"{args.text} has {len(tokens)} tokens, and {args.sequences * length} are needed")
        sequences = [tokens[index * length : (index + 1) * length] for index in range(args.sequences)]
    else:
        # The legacy generator's stream is frozen, so an oracle file stays valid on any numpy.
        sequences = np.random.RandomState(1).randint(args.vocabulary, size=(args.sequences, length)).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        ids, oracle = Path(scratch, "tokens.json"), args.oracle or Path(scratch, "oracle.f32")
        ids.write_text(json.dumps(sequences))

        def score(*flags: str | Path) -> dict[str, float]:
            command = [args.strata, "score", "--model", args.model, "--tokens", ids, *flags]
            return dict(json.loads(subprocess.check_output(command)))

        if not oracle.exists():
            score(*args.oracle_flags.split(), "--prefill", str(args.positions), "--save", oracle)
        for route in args.routes:
            scores = score("--backend", args.backend, "--oracle", oracle, *ROUTES[route].split(), *args.flags.split())
            print(f"Strata, {route}: mean KL {scores['mean_kl']:.3g}", flush=True)
        if not args.no_peer:
            logits = np.memmap(oracle, "<f4", "r").reshape(args.sequences, args.positions, -1)
            print(f"llama.cpp: mean KL {peer_kl(args.model, sequences, logits, args.backend != 'cpu'):.3g}")


if __name__ == "__main__":
    main()
