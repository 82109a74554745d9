"""Writes a tiny model that makes one given call, and then says whether it was shown a given word, or an image.

Its layers do nothing, and each token's logits name its successor. Its template ends the prompt with the token that
starts the right reply. It is a Qwen3.5 of the tiny shapes' width, so the encoder of `strata synth --mmproj` fits it.
"""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np

SUCCESS, FAILURE = "The task is done.", "The task has failed."
WIDTH = 64
END = "<|end|>"
# As the word, this asks for an image: the server writes it only for one that the encoder is to read.
IMAGE = "<|image_pad|>"
TEMPLATE = """
{%- if tools %}Call these in <tool_call>: {{ tools | tojson }}<|end|>{% endif -%}
{%- for message in messages -%}
{{ message.role }}: {{ message.reasoning_content }}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{%- endfor -%}
{%- set results = messages | selectattr('role', 'eq', 'tool') | list -%}
{#- Chat completions' clients send a tool's image in a user's message. -#}
{%- set shown = messages | map(attribute='content') | join -%}
{#- The model reasons in <think>. -#}
{%- if not results and tools %}<|reply0|>{% elif WORD in shown %}<|reply1|>{% else %}<|reply2|>{% endif -%}
"""


def write(path: Path, tool: str, arguments: dict[str, Any], word: str) -> None:
    call = json.dumps({"name": tool, "arguments": arguments})
    replies = [
        ["<think>I should", " look.</think>", "<tool_call>\n", call[:-8], call[-8:], "\n</tool_call>"],
        ["<think>It is there.</think>", SUCCESS],
        [FAILURE],
    ]
    letters = gguf.vocab.bytes_to_unicode()
    tokens = [letters[byte] for byte in range(256)] + ["zz", END, "<|vision_start|>", IMAGE, "<|vision_end|>"]
    kinds = [gguf.TokenType.NORMAL] * 257 + [gguf.TokenType.CONTROL] * 4
    end = tokens.index(END)
    successors: dict[int, int] = {}
    for number, pieces in enumerate(replies):
        chain = [*range(len(tokens), len(tokens) + len(pieces) + 1), end]
        successors.update(zip(chain, chain[1:], strict=False))
        tokens += [f"<|reply{number}|>", *("".join(letters[byte] for byte in piece.encode()) for piece in pieces)]
        kinds += [gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * len(pieces)
    padding = -len(tokens) % 32
    tokens += [f"<|unused{index}|>" for index in range(padding)]
    kinds += [gguf.TokenType.UNUSED] * padding

    # A scripted token's embedding is a unit vector of its own. All others share the first, which ends the reply.
    embedding, head = np.zeros((2, len(tokens), WIDTH), np.float32)
    embedding[:, 0], head[end, 0] = 1, 10
    for place, (token, successor) in enumerate(successors.items(), 1):
        embedding[token], head[successor, place] = np.eye(WIDTH)[place], 10

    writer = gguf.GGUFWriter(path, "qwen35")
    sizes = {"context_length": 1 << 18, "embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 1}
    sizes |= dict.fromkeys(["attention.head_count", "attention.head_count_kv", "full_attention_interval"], 1)
    # No layer is a delta net, but its keys must be there.
    sizes |= {"ssm.group_count": 1, "ssm.time_step_rank": 1}
    sizes |= {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.inner_size": 32}
    for key, size in sizes.items():
        writer.add_uint32(f"qwen35.{key}", size)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(["z z"])
    writer.add_eos_token_id(end)
    writer.add_chat_template(TEMPLATE.replace("WORD", json.dumps(word)))
    tensors = {"token_embd": embedding, "output": head}
    norms = [f"blk.0.{name}_norm" for name in ["attn", "attn_q", "attn_k", "post_attention"]]
    tensors |= dict.fromkeys(["output_norm", *norms], np.ones(WIDTH, np.float32))
    tensors["blk.0.attn_q"] = np.zeros((2 * WIDTH, WIDTH), np.float32)
    matrices = ["attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    tensors |= {f"blk.0.{name}": np.zeros((WIDTH, WIDTH), np.float32) for name in matrices}
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
