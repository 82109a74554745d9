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
from dataclasses import dataclass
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
    return np.asarray(torch.cat(rows))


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


@dataclass
class Scorer:
    """Prints one line for each model, from the files in `work`."""

    args: argparse.Namespace
    work: Path

    def prepare(self, windows: list[list[int]]) -> None:
        ids = self.work / "tokens.json"
        if not ids.exists() or json.loads(ids.read_text()) != windows:
            logits = oracle_logits(self.args.folder, windows)
            logits.astype("<f4").tofile(self.work / "oracle.f32")
            write_peer_base(self.work / "oracle.kld", windows, logits)
            ids.write_text(json.dumps(windows))

    def strata(self, label: str, model: Path, *flags: str) -> None:
        files: list[str | Path] = ["--tokens", self.work / "tokens.json", "--oracle", self.work / "oracle.f32"]
        command = [self.args.strata, "score", "--model", model, "--backend", self.args.backend, "--from", FIRST]
        scores = json.loads(output_of(*command, *files, *flags))
        show(f"Strata, {label}", scores["mean_kl"], 100 * scores["same_best_share"], scores["perplexity"])

    def peer(self, label: str, model: Path) -> None:
        flags: list[str | Path] = ["--kl-divergence-base", self.work / "oracle.kld", "--kl-divergence"]
        report = output_of(self.args.llama_perplexity, "-m", model, "-c", WINDOW, *flags)
        names = (r"Mean\s+KLD", "Same top p", r"Mean PPL\(Q\)")
        show(f"llama.cpp, {label}", *(float(re.findall(name + r"\s*:\s+(\S+)", report)[-1]) for name in names))


def show(label: str, mean_kl: float, same_best_percent: float, perplexity: float) -> None:
    print(
        f"{label}: mean KL {mean_kl:.3g}, same best {same_best_percent:.1f}%, perplexity {perplexity:.4f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder of safetensors")
    parser.add_argument("ggufs", type=Path, nargs="*", help="score these files of the model on both engines instead")
    parser.add_argument("--strata", default="strata")
    parser.add_argument("--llama-perplexity", default="llama-perplexity")
    parser.add_argument("--text", type=Path, help="default: parts of the Python Language Reference")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--keep", type=Path, help="a folder in which the oracle's logits stay for the next run")
    args = parser.parse_args()

    text = args.text.read_text() if args.text else default_text()
    tokens = AutoTokenizer.from_pretrained(args.folder)(text).input_ids
    if len(tokens) < WINDOW * WINDOWS:
        raise SystemExit(f"the text has {len(tokens)} tokens, but {WINDOW * WINDOWS} are needed")
    with tempfile.TemporaryDirectory() as scratch:
        scorer = Scorer(args, args.keep or Path(scratch))
        scorer.work.mkdir(exist_ok=True)
        scorer.prepare([tokens[start : start + WINDOW] for start in range(0, WINDOW * WINDOWS, WINDOW)])
        for path in args.ggufs:
            scorer.strata(path.name, path)
            scorer.peer(path.name, path)
        if args.ggufs:
            return
        quantized = Path(scratch, "q8_0.gguf")
        output_of(args.strata, "convert", "--model", args.folder, "--type", "Q8_0", "--output", quantized)
        scorer.strata("unquantized", args.folder)
        scorer.strata("Q8_0", quantized)
        scorer.peer("Q8_0", quantized)
        scorer.strata("Q8_0, f16 route", quantized, "--prompt-gemm", "f16")
        scorer.strata("Q8_0, decode", quantized, "--decode", str(FIRST))


if __name__ == "__main__":
    main()
