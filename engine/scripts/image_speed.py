#!/usr/bin/env python3
"""Time a vision encoder in Strata and in llama.cpp, in alternating rounds, and print images a minute.

Both sides are timed from an image's scaled pixels to its embeddings in RAM, on images of the same shape. llama.cpp has
normalised its pixels before, keeps its encoder on the card, and gets the faster of its two kinds of attention.
"""

import argparse
import ctypes
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from records import Records, table

TOKEN_SIDE = 32
WITHOUT_FLASH_ATTENTION, WITH_FLASH_ATTENTION = 0, 1


def peer_milliseconds(options: argparse.Namespace, grids: list[list[int]], attention: int) -> list[float]:
    """The median for each grid of rows and columns of tokens, after a run that warms up."""
    sys.path.insert(0, str(options.peer))
    llama, mtmd = (importlib.import_module(name) for name in ("llama_cpp", "llama_cpp.mtmd_cpp"))
    llama.llama_backend_init()
    loading, wishes = llama.llama_model_default_params(), mtmd.mtmd_context_params_default()
    loading.vocab_only = True
    wishes.use_gpu, wishes.n_threads, wishes.flash_attn_type = options.backend != "cpu", options.threads, attention
    wishes.warmup, wishes.print_timings = False, False
    model = llama.llama_model_load_from_file(bytes(options.model), loading)
    context = model and mtmd.mtmd_init_from_file(bytes(options.mmproj), model, wishes)
    if not context:
        raise SystemExit("llama.cpp could not load the model or its encoder")

    def encode(rows: int, columns: int) -> float:
        width, height, marker = TOKEN_SIDE * columns, TOKEN_SIDE * rows, mtmd.mtmd_default_marker()
        pixels = (ctypes.c_uint8 * (3 * width * height)).from_buffer_copy(os.urandom(3 * width * height))
        bitmaps = (ctypes.c_void_p * 1)(mtmd.mtmd_bitmap_init(width, height, pixels))
        chunks, text = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_text(marker, len(marker), False, True)
        mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), bitmaps, 1)
        each = (mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks)))
        [image] = (chunk for chunk in each if mtmd.mtmd_input_chunk_get_n_tokens(chunk) == rows * columns)
        began = time.perf_counter()
        if mtmd.mtmd_encode_chunk(context, image):
            raise SystemExit("llama.cpp could not encode the image")
        return 1e3 * (time.perf_counter() - began)

    medians = [statistics.median([encode(*grid) for _ in range(1 + options.runs)][1:]) for grid in grids]
    if options.sms and not ctypes.c_int.in_dll(ctypes.CDLL(None), "held_streams").value:
        raise SystemExit("llama.cpp made its streams past hold_sms, so it had the whole card")
    return medians


def output_of(command: list[str], environment: dict[str, str]) -> Any:
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr.strip()[-600:]}")
    return json.loads(done.stdout)


def compare(options: argparse.Namespace) -> None:
    records = Records(options.raw, [options.model.parent, options.mmproj.parent])
    records.row = options.backend + (f", {options.sms} SMs" if options.sms else f", {options.threads} threads")
    flags = {"model": options.model, "mmproj": options.mmproj, "backend": options.backend, "threads": options.threads}
    flags |= {"sm-budget": options.sms, "images": options.tokens, "runs": options.runs, "prompts": 16, "decode": 1}
    ours = ["bench", "--json", *(f"--{name}={value}" for name, value in flags.items() if value), *options.flags]
    held = {"LD_PRELOAD": str(options.hold_sms), "HOLD_SMS": str(options.sms)} if options.sms else {}
    attentions = [WITH_FLASH_ATTENTION, WITHOUT_FLASH_ATTENTION]
    for index in range(options.rounds):
        report = output_of([options.strata, *ours], {})
        records.note(command=ours, output=report)
        grids = [[image["rows"], image["columns"]] for image in report["images"]]
        theirs = {
            attention: output_of([sys.executable, *sys.argv, f"--as-peer={json.dumps([grids, attention])}"], held)
            for attention in attentions
        }
        records.note(peer_ms_by_flash_attention=theirs)
        for image, *peer in zip(report["images"], *theirs.values(), strict=True):
            metric = f"images of {image['image_tokens']} tokens a minute"
            records.measured(metric, "strata", index, [6e4 / statistics.median(image["runs_ms"])])
            records.measured(metric, "baseline", index, [6e4 / min(peer)])
        # Later rounds leave out a kind of attention that won nowhere.
        best = [min(times) for times in zip(*theirs.values(), strict=True)]
        attentions = [attention for attention, times in theirs.items() if set(times) & set(best)]
    print(table(records.all))


def main() -> None:
    def absolute(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("model", type=absolute, help="a GGUF file")
    add("mmproj", type=absolute, help="its vision encoder")
    add("--peer", type=absolute, required=True, help="the folder that holds llama_cpp, built with its mtmd library")
    add("--raw", type=Path, help="a new file, which gets every measurement as JSON Lines")
    add("--tokens", default="300,1024", help="of each image")
    add("--backend", default="cuda", help="cuda or cpu")
    add("--threads", type=int, default=8, help="for both")
    add("--sms", type=int, help="for both; it needs --hold-sms")
    add("--hold-sms", type=absolute, help="the library built from hold_sms.c")
    add("--rounds", type=int, default=3, help="each starts both engines once")
    add("--runs", type=int, default=5, help="of each image in a round")
    add("--strata", default="strata", help="the program")
    add("--flag", dest="flags", action="append", default=[], help="for Strata, such as --flag=--kernels=matrix")
    add("--as-peer", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(peer_milliseconds(options, *options.as_peer)))
    else:
        compare(options)


if __name__ == "__main__":
    main()
