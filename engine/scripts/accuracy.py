#!/usr/bin/env python3
"""Teacher-forced KL divergence from `transformers` in f32, for Strata and for llama.cpp, on one model folder.

Four windows of 1,024 tokens are scored in their second halves, as llama-perplexity scores them: 2,044 positions.
Needs PyTorch and transformers.
"""

import argparse
import json
import pydoc_data.topics
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW, WINDOWS = 1024, 4
FIRST = WINDOW // 2
Logits = npt.NDArray[np.float32]


def default_text() -> str:
    """Chapters of the Python Language Reference, which every Python carries."""
    chapters = ("execmodel", "objects", "exceptions", "debugger")
    return "\n".join(pydoc_data.topics.topics[chapter] for chapter in chapters)


def oracle_logits(folder: Path, windows: list[list[int]]) -> Logits:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        rows = [model(torch.tensor([tokens]), use_cache=False).logits[0, FIRST:-1] for tokens in windows]
    return torch.cat(rows).numpy()


def write_peer_base(path: Path, windows: list[list[int]], logits: Logits) -> None:
    """The file that --kl-divergence-base reads: per position a scale, a floor, and 16-bit steps above that floor."""
    vocabulary = logits.shape[1]
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("<3i", WINDOW, vocabulary, WINDOWS))
        file.write(np.array(windows, "<i4").tobytes())
        for row in logits:
            logprobs = torch.from_numpy(row).double().log_softmax(0).numpy()
            floor = max(logprobs.min(), logprobs.max() - 24)
            scale = (logprobs.max() - floor) / 65535
            steps = np.rint(np.maximum(logprobs - floor, 0) / scale).astype("<u2")
            file.write(struct.pack("<2f", scale, floor) + steps.tobytes() + bytes(2 * (vocabulary % 2)))


def output_of(*command: str | Path | int) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr[-2000:]}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder of safetensors")
    parser.add_argument("--strata", default="strata")
    parser.add_argument("--llama-perplexity", default="llama-perplexity")
    parser.add_argument("--text", type=Path, help="default: parts of the Python Language Reference")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--keep", type=Path, help="a folder in which the oracle's logits stay for the next run")
    parser.add_argument("--gguf", type=Path, action="append", default=[], help="score this file too, on both engines")
    args = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(args.folder)(
        args.text.read_text() if args.text else default_text()
    ).input_ids
    if len(tokens) < WINDOW * WINDOWS:
        raise SystemExit(f"the text has {len(tokens)} tokens, but {WINDOW * WINDOWS} are needed")
    windows = [tokens[start : start + WINDOW] for start in range(0, WINDOW * WINDOWS, WINDOW)]
    with tempfile.TemporaryDirectory() as scratch:
        work = args.keep or Path(scratch)
        work.mkdir(exist_ok=True)
        ids, oracle, base = work / "tokens.json", work / "oracle.f32", work / "oracle.kld"
        if not ids.exists() or json.loads(ids.read_text()) != windows:
            logits = oracle_logits(args.folder, windows)
            logits.astype("<f4").tofile(oracle)
            write_peer_base(base, windows, logits)
            ids.write_text(json.dumps(windows))

        def score(label: str, model: Path, *flags: str) -> None:
            common: list[str | Path | int] = ["--tokens", ids, "--from", FIRST, "--oracle", oracle]
            scores = json.loads(
                output_of(args.strata, "score", "-m", model, "--backend", args.backend, *common, *flags)
            )
            print(
                f"Strata, {label}: mean KL {scores['mean_kl']:.3g}, same best {scores['same_best_share']:.1%}",
                flush=True,
            )

        def score_peer(label: str, model: Path) -> None:
            flags: list[str | Path | int] = ["-c", WINDOW, "--kl-divergence-base", base, "--kl-divergence"]
            report = output_of(args.llama_perplexity, "-m", model, *flags)
            mean, same = (re.findall(pattern + r":\s+(\S+)", report)[-1] for pattern in (r"Mean\s+KLD", "Same top p"))
            print(f"llama.cpp, {label}: mean KL {float(mean):.3g}, same best {float(same):.1f}%", flush=True)

        quantized = Path(scratch, "q8_0.gguf")
        output_of(args.strata, "convert", "-m", args.folder, "--type", "Q8_0", "-o", quantized)
        score("unquantized", args.folder)
        score("Q8_0", quantized)
        score("Q8_0, f16 route", quantized, "--prompt-gemm", "f16")
        score("Q8_0, decode", quantized, "--decode", str(FIRST))
        score_peer("Q8_0", quantized)
        for path in args.gguf:
            score(path.name, path)
            score_peer(path.name, path)


if __name__ == "__main__":
    main()
