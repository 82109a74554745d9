#!/usr/bin/env python3
"""Store what `transformers` makes of images, for the tests in tests/engine/models/images.rs.

Needs PyTorch, torchvision, Pillow and transformers 5.27. The one argument is llama.cpp's convert_hf_to_gguf.py.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from oracle_fixtures import CASES, COMMON, END, describe, make
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2VLImageProcessor

OUTPUT = Path(__file__).parents[1] / "tests/fixtures/oracle"
START, STOP, PAD = 45, 46, 47
PATCH = 8
ORIENTATION = 0x0112

# The hidden width is no multiple of 32, as the real one is not.
TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_heads": 4,
    "patch_size": PATCH,
    "num_position_embeddings": 25,
    "out_hidden_size": COMMON["hidden_size"],
}
PREPROCESSOR: dict[str, Any] = {
    "patch_size": PATCH,
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.3, 0.4],
    "size": {"shortest_edge": 4 * (2 * PATCH) ** 2, "longest_edge": 16 * (2 * PATCH) ** 2},
}
# Neither is square, and neither needs scaling. They start at tokens 6 and 26, which 4 does not divide.
SEEN = {"wide.png": (80, 48), "tall.png": (32, 64)}


def picture(width: int, height: int) -> Image.Image:
    """Gradients, hard edges that make a filter overshoot, and a band of every opacity."""
    y, x = np.mgrid[:height, :width]
    edges = 255 * ((x // 7 + y // 5) % 2)
    alpha = np.where(y < height // 3, 255 * x // width, 255)
    return Image.fromarray(np.dstack([255 * x // width, edges, (3 * x + 5 * y) % 256, alpha]).astype(np.uint8))


def turned(orientation: int) -> dict[str, Any]:
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return {"exif": exif}


def store_pixels(processor: Qwen2VLImageProcessor) -> None:
    """Each file, and beside it as a PNG the pixels that the model gets."""
    files: dict[str, tuple[Image.Image, dict[str, Any]]] = {
        "large.png": (picture(211, 130).convert("RGB"), {}),
        "small.png": (picture(13, 9).convert("RGB"), {}),
        "halves.png": (picture(40, 56).convert("RGB"), {}),
        "transparent.png": (picture(50, 70), {}),
        "grey.png": (picture(45, 37).convert("L"), {}),
        "turned.png": (picture(101, 60).convert("RGB"), turned(6)),
        "mirrored.png": (picture(37, 90).convert("RGB"), turned(7)),
        "lossless.webp": (picture(61, 43), {"lossless": True, "exact": True}),
        "palette.gif": (picture(47, 52).convert("RGB").quantize(32), {"transparency": 3}),
        "turned.jpg": (picture(90, 50).convert("RGB"), {"quality": 90, **turned(8)}),
    }
    for name, (image, options) in files.items():
        path = OUTPUT / "images" / name
        image.save(path, **options)
        upright = ImageOps.exif_transpose(Image.open(path))
        levels = processor(upright, do_rescale=False, do_normalize=False, return_tensors="pt")
        _, rows, columns = levels.image_grid_thw[0].tolist()
        patches = levels.pixel_values.reshape(rows // 2, columns // 2, 2, 2, 3, 2, PATCH, PATCH)[:, :, :, :, :, 0]
        pixels = patches.permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * PATCH, columns * PATCH, 3)
        Image.fromarray(pixels.numpy().astype(np.uint8)).save(f"{path}.scaled.png", optimize=True)


def store_model(case: str, processor: Qwen2VLImageProcessor, converter: str | None) -> None:
    """The prompt's logits. Its tokens have one pad for each image, as a template writes them."""
    text_type, settings = CASES[case]
    words = np.random.default_rng(2).integers(END + 1, START, 48).tolist()
    tokens = [*words[:5], START, PAD, STOP, *words[5:8], START, PAD, STOP, *words[8:]]
    images = processor([Image.open(OUTPUT / "images" / name) for name in SEEN], return_tensors="pt")
    counts = iter((images.image_grid_thw.prod(-1) // 4).tolist())
    ids = torch.tensor([[each for token in tokens for each in [token] * (next(counts) if token == PAD else 1)]])
    marks = {"vision_start_token_id": START, "vision_end_token_id": STOP, "image_token_id": PAD}
    if "indexer_n_heads" in settings:
        # With few heads, some blocks score exactly 0, and `topk` leaves the order of ties open.
        settings = {**settings, "indexer_n_heads": 12}
    parts = {"text_config": {**COMMON, **settings}, "vision_config": TOWER}
    config = AutoConfig.for_model(text_type.removesuffix("_text"), **parts, **marks)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
        weights = Path(folder, "model.safetensors")
        tensors = {name: describe(name, initial) for name, initial in sorted(load_file(weights).items())}
        tensors["model.visual.patch_embed.proj.weight"]["spread"] = 0.0625
        save_file({name: make(name, entry) for name, entry in tensors.items()}, weights, {"format": "pt"})
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        with torch.inference_mode():
            logits = model(ids, mm_token_type_ids=(ids == PAD).int(), use_cache=False, **images).logits[0]
        logits.numpy().astype("<f4").tofile(OUTPUT / f"{case}-images.f32")
        record = {"config": json.loads(Path(folder, "config.json").read_text()), "tokens": tokens, "tensors": tensors}
        (OUTPUT / f"{case}-images.json").write_text(json.dumps(record) + "\n")
        if converter:
            Path(folder, "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
            options = ["--mmproj", "--outtype=f32", "--model-name=checkpoint", f"--outfile={OUTPUT}/mmproj-{case}.gguf"]
            subprocess.run([sys.executable, converter, folder, *options], check=True)


def main() -> None:
    (OUTPUT / "images").mkdir(exist_ok=True)
    (OUTPUT / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR) + "\n")
    processor = Qwen2VLImageProcessor(**PREPROCESSOR)
    store_pixels(processor)
    for name, size in SEEN.items():
        picture(*size).convert("RGB").save(OUTPUT / "images" / name, optimize=True)
    for case in "qwen35", "qwen35moe", "qwen4exp":
        store_model(case, processor, sys.argv[1] if case == "qwen4exp" else None)


if __name__ == "__main__":
    main()
