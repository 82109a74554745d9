#!/usr/bin/env python3
"""Write the two files of src/quant that come from ggml: the IQ grids, and digests of what its codecs produce.

The committed files come from the ggml inside llama-cpp-python 0.3.38.
"""

import argparse
import ctypes
import hashlib
import math
import re
import struct
from array import array
from pathlib import Path

QUANT = Path(__file__).resolve().parent.parent / "src" / "quant"
GRIDS = {"iq2xxs": 8, "iq2xs": 8, "iq2s": 8, "iq1s": 8, "iq3xxs": 4, "iq3s": 4}  # name: values in a point
DECODED_VALUES = 1 << 19  # enough to meet every point of the largest grid
ENCODED_VALUES = 1 << 16


def packed_grid(header: str, name: str, width: int) -> bytes:
    """Each point as a u16 that holds, for each of its values, the rank among the grid's levels."""
    table = header.split(f" {name}_grid, ")[1].split("GGML_TABLE_END")[0]
    points = [array("b", int(word, 16).to_bytes(width, "little")) for word in re.findall(r"0x\w+", table)]
    levels = sorted({value for point in points for value in point})
    words = [sum(levels.index(value) << (16 // width * at) for at, value in enumerate(point)) for point in points]
    return struct.pack(f"<{len(words)}H", *words)


def random_bytes(count: int) -> bytes:
    """SHA-256 of a counter, as in src/quant/tests.rs."""
    return b"".join(hashlib.sha256(struct.pack("<I", index)).digest() for index in range(count // 32))


def decoded(ggml: ctypes.CDLL, name: str, size: int) -> bytes:
    source = random_bytes(size)
    if name == "F32":
        values = array("f", source)
    else:
        floats = {"F16": "ggml_fp16_to_fp32_row", "BF16": "ggml_bf16_to_fp32_row"}
        function = floats.get(name, "dequantize_row_" + name.lower().replace("_k", "_K"))
        output = ctypes.create_string_buffer(4 * DECODED_VALUES)
        ggml[function](source, output, ctypes.c_int64(DECODED_VALUES))
        values = array("f", output.raw)
    return array("f", (math.nan if math.isnan(value) else value for value in values)).tobytes()


def encoded(ggml: ctypes.CDLL, function: str, size: int) -> bytes:
    """The input's blocks shrink from 16 bits to 1, so that many values lie halfway between two codes."""
    words = array("h", random_bytes(2 * ENCODED_VALUES))
    values = array("f", ((word >> (index // 32 % 16)) / 1024 for index, word in enumerate(words)))
    output = ctypes.create_string_buffer(size)
    ggml[function](values.tobytes(), output, ctypes.c_int64(ENCODED_VALUES))
    return output.raw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("header", type=Path, help="ggml-common.h")
    parser.add_argument("library", help="libggml-base.so")
    arguments = parser.parse_args()

    header = arguments.header.read_text()
    (QUANT / "grids.bin").write_bytes(b"".join(packed_grid(header, *grid) for grid in GRIDS.items()))

    ggml = ctypes.CDLL(arguments.library)
    encoders = {
        "F16": "ggml_fp32_to_fp16_row",
        "BF16": "ggml_fp32_to_bf16_row_ref",
        "Q8_0": "quantize_row_q8_0_ref",
        "Q4_0": "quantize_row_q4_0_ref",
    }
    lines = []
    for name, type_id in re.findall(r"(\w+) = (\d+), \d+, \d+;", (QUANT / "format.rs").read_text()):
        block_values, block_bytes = ggml.ggml_blck_size(int(type_id)), ggml.ggml_type_size(int(type_id))
        outputs = {"decode": decoded(ggml, name, DECODED_VALUES // block_values * block_bytes)}
        if name in encoders:
            outputs["encode"] = encoded(ggml, encoders[name], ENCODED_VALUES // block_values * block_bytes)
        lines += [f"{step} {name} {hashlib.sha256(output).hexdigest()}\n" for step, output in outputs.items()]
    (QUANT / "ggml-digests.txt").write_text("".join(lines))


if __name__ == "__main__":
    main()
