#!/usr/bin/env python3
"""Store what `transformers` computes, for the tests in tests/engine/models/oracle.rs.

Needs PyTorch and transformers 5.27, or 5.17 for all but the draft block.
Each tiny model's weights follow from a formula that the tests repeat, so only its config, shapes and logits are kept.
"""

import json
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

OUTPUT = Path(__file__).parents[1] / "tests/fixtures/oracle"
VOCABULARY, LENGTH, END = 48, 80, 7

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "bos_token_id": END,
    "eos_token_id": END,
}
DENSE = {"intermediate_size": 96}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
# Two key heads with three value heads each, so that the order of value heads matters.
HYBRID = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
SHARED = {"shared_expert_intermediate_size": 64}
# The prompt is five times the indexer's budget.
FLASH_NEXT = {
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
}
SCALED = {"rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 64}
GRANITE = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "attention_multiplier": 0.25,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {**DENSE, "rope_parameters": LLAMA3}),
    "granitemoe": ("granitemoe", GRANITE),
    "qwen3": ("qwen3", {**DENSE, "rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 2.0}}),
    "qwen3moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True, "rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "qwen35": ("qwen3_5_text", {**DENSE, **HYBRID}),
    "qwen35moe": ("qwen3_5_moe_text", {**EXPERTS, **SHARED, **HYBRID}),
    "qwen4exp": ("qwen4_exp_text", {**EXPERTS, **SHARED, **HYBRID, **FLASH_NEXT}),
}

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_TEXT = (
    "The ferry left at six, an hour before the bakery opened, so Marta crossed the strait on an empty stomach. "
    "She spent the trip on a function that still failed:\n\ndef mean(values):\n    return sum(values) / len(values)\n"
)


def uniform(name: str, count: int) -> npt.NDArray[np.float32]:
    """Values in -1..1 from SplitMix64's scrambler, seeded by the tensor's name."""
    bits = (np.arange(count, dtype=np.uint64) + np.uint64(zlib.adler32(name.encode()) << 32)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray((bits >> np.uint64(40)).astype(np.float32) / np.float32(1 << 23) - np.float32(1))


def describe(name: str, initial: torch.Tensor) -> dict[str, Any]:
    """Norms and convolutions get random values too: their usual start, all ones or all zeros, would hide faults."""
    shape = list(initial.shape)
    if not initial.is_floating_point():
        return {"shape": shape, "integers": initial.tolist()}
    if "norm" in name:
        return {"shape": shape, "centre": round(initial.mean().item()), "spread": 0.5}
    if name.endswith("A_log"):
        return {"shape": shape, "centre": -2, "spread": 2}
    spread = 1 if len(shape) == 1 or "embed" in name else round(2 / shape[-1] ** 0.5, 3)
    return {"shape": shape, "centre": 0, "spread": spread}


def make(name: str, entry: dict[str, Any]) -> torch.Tensor:
    if "integers" in entry:
        return torch.tensor(entry["integers"])
    values = np.float32(entry["centre"]) + np.float32(entry["spread"]) * uniform(name, int(np.prod(entry["shape"])))
    return torch.from_numpy(values.reshape(entry["shape"]))


def logits_of(model: str, tokens: list[int]) -> torch.Tensor:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    with torch.inference_mode():
        logits: torch.Tensor = loaded(torch.tensor([tokens]), use_cache=False).logits[0]
    return logits


def draft_logits_of(folder: str, tokens: list[int]) -> torch.Tensor:
    """Takes the model's last layer as the draft block of the others, with the rest drawn under its GGUF names.

    There is a row for each token, and one more for the last token as the second draft of a chain.
    """
    from transformers.modeling_layers import MtpLayerHC

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    trunk, width = model.model, model.config.hidden_size
    layer, mixer = trunk.layers[-1], trunk.hyper_connection_mixer
    block = MtpLayerHC(model.config, type(layer), type(mixer.hc_norm), type(mixer), len(trunk.layers) - 1)
    block.mtp_block = layer

    def draw(stem: str, *shape: int) -> torch.Tensor:
        return make(f"nextn.{stem}", {"shape": shape, "centre": 0, "spread": 0.25})

    block.e_proj.weight.data, block.h_proj.weight.data = draw("eh_proj", width, 2 * width).split(width, dim=1)
    own = block.hyper_connection_mixer
    parts = {"enorm": block.enorm, "hnorm": block.hnorm, "hc_head_norm": own.hc_norm}
    parts |= {"hc_head_down": own.input_mix_weight_down, "hc_head_up": own.input_mix_weight_up}
    for stem, part in parts.items():
        part.weight.data = draw(stem, *part.weight.shape)

    calls: list[tuple[torch.Tensor, dict[str, Any], torch.Tensor]] = []
    layer.register_forward_hook(lambda _, ins, named, out: calls.append((ins[0], named, out)), with_kwargs=True)
    with torch.inference_mode():
        model(torch.tensor([tokens]), use_cache=False)
        residual, named, _ = calls[0]
        embeddings = trunk.embed_tokens(torch.tensor([tokens]))
        before = torch.cat([torch.zeros_like(residual[:, :1]), residual[:, :-1]], dim=1)
        named = {"position_ids": None, "cache": None, **named}
        first = block(embeddings, before, **named)[0]
        before[:, -1] = calls[1][2][:, -2]
        logits: torch.Tensor = model.lm_head(torch.cat([first, block(embeddings, before, **named)[0, -1:]]))
    return logits


def store_tiny(
    case: str, model_type: str, settings: dict[str, Any], run: Callable[[str, list[int]], torch.Tensor] = logits_of
) -> None:
    tokens = np.random.default_rng(1).integers(END + 1, VOCABULARY, LENGTH).tolist()
    tokens[30] = tokens[50] = tokens[51] = END
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model(model_type, **{**COMMON, **settings})
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        weights = Path(folder, "model.safetensors")
        tensors = {name: describe(name, initial) for name, initial in sorted(load_file(weights).items())}
        save_file({name: make(name, entry) for name, entry in tensors.items()}, weights, {"format": "pt"})
        saved_config = json.loads(Path(folder, "config.json").read_text())
        run(folder, tokens).numpy().astype("<f4").tofile(OUTPUT / f"{case}.f32")
    (OUTPUT / f"{case}.json").write_text(
        json.dumps({"config": saved_config, "tokens": tokens, "tensors": tensors}) + "\n"
    )


def store_draft_block() -> None:
    model_type, settings = CASES["qwen4exp"]
    layers = {"num_hidden_layers": 5, "layer_types": 3 * ["linear_attention"] + 2 * ["indexed_attention"]}
    store_tiny("qwen4exp-mtp", model_type, {**settings, **layers}, draft_logits_of)


def store_real() -> None:
    """The vocabulary is too large to keep whole, so this keeps each position's eight likeliest tokens."""
    tokens = AutoTokenizer.from_pretrained(REAL_MODEL)(REAL_TEXT).input_ids
    best = logits_of(REAL_MODEL, tokens).log_softmax(-1).topk(8)
    logprobs = best.values.double().round(decimals=5).tolist()
    record = {"model": REAL_MODEL, "tokens": tokens, "best": best.indices.tolist(), "logprobs": logprobs}
    (OUTPUT / "smollm2.json").write_text(json.dumps(record) + "\n")


def main() -> None:
    for case, (model_type, settings) in CASES.items():
        store_tiny(case, model_type, settings)
    store_real()
    store_draft_block()


if __name__ == "__main__":
    main()
