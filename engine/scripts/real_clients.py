#!/usr/bin/env python3
"""Has Codex, Claude Code, opencode, Qwen Code, pydantic-ai, guidellm and lm-eval, unchanged, each complete a task.

An agent must read a file for a scripted model, and a coding agent an image too. guidellm and lm-eval get a real model,
and lm-eval's log-likelihoods must agree with those of `transformers`. Every client has a scratch home, and no telemetry
or update checks. They must be on PATH:

    npm install @openai/codex @anthropic-ai/claude-code opencode-ai @qwen-code/qwen-code  # on Node 22 or later
    pip install gguf 'pydantic-ai-slim[openai]' guidellm 'lm-eval[api,hf]'
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import scripted_agent
from serving import server

KEY, WORD, TASK = "real-clients", "tangerine", "Read the file."
PICTURE = Path(__file__).resolve().parents[1] / "tests/fixtures/oracle/images/large.png"
QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "München"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "100 °C"]),
    ("def add(a, b):\n    return", ["a + b", "None", "🦀"]),
    ("One, two, three, four, " * 12 + "one, two,", ["three, four", "seven", "and so on"]),
]
# In nats, for a whole continuation. Both sides sum in f32, but Strata's KV cache is f16.
TOLERANCE = 0.05
PYDANTIC_AGENT = """
import pathlib, sys, pydantic_ai
agent = pydantic_ai.Agent("openai:m")
@agent.tool_plain
def read(path: str) -> str:
    return pathlib.Path(path).read_text()
print(agent.run_sync(sys.argv[1]).output)
print(agent.run_stream_sync(sys.argv[1]).get_output())
"""


@dataclass
class Trial:
    strata: str
    model: Path
    home: Path

    @property
    def note(self) -> Path:
        return self.home / "note.txt"

    @property
    def picture(self) -> Path:
        return self.home / "picture.png"

    def run(self, *command: str | Path, **variables: str) -> str:
        """Gives the standard output of a command that sees nothing of the caller's environment but PATH."""
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.home), "OPENAI_API_KEY": KEY, **variables}
        environment |= dict.fromkeys(["DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1")
        done = subprocess.run(
            command,
            cwd=self.home,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        return done.stdout

    def write(self, name: str, text: str) -> None:
        (self.home / name).parent.mkdir(exist_ok=True)
        (self.home / name).write_text(text)

    @contextmanager
    def serve(self, model: Path, *flags: str) -> Iterator[str]:
        with server(self.strata, ["--model", str(model), "--api-key", KEY, *flags]) as url:
            yield url

    def agent(self, tool: str, arguments: dict[str, Any], run: Callable[[str], str], word: str = WORD) -> str:
        """`run` gets the base URL of a model that makes this call, and gives what the agent printed."""
        self.note.write_text(f"{WORD}\n")
        scripted_agent.write(self.home / "agent.gguf", tool, arguments, word)
        flags = ["--backend=cpu", "--max-context=262144", "--batch=2"]
        if word == scripted_agent.IMAGE:
            shutil.copy(PICTURE, self.picture)
            self.run(self.strata, "synth", "--model=tiny-qwen4exp", "--mmproj", "--output=tiny.gguf")
            flags.append(f"--mmproj={self.home / 'mmproj-tiny.gguf'}")
        with self.serve(self.home / "agent.gguf", *flags) as url:
            printed = run(f"{url}/v1")
        assert printed.strip() and set(printed.strip().splitlines()) == {scripted_agent.SUCCESS}, (word, printed)
        return f"called {tool}, and answered from its result"

    def image(self, tool: str, parameter: str, run: Callable[[str], str]) -> str:
        self.agent(tool, {parameter: str(self.picture)}, run, scripted_agent.IMAGE)
        return f"; sent an image from {tool}"


def codex(trial: Trial) -> str:
    def run(url: str) -> str:
        settings = f"""
            model = "strata"
            model_provider = "strata"
            model_providers.strata = {{ name = "Strata", base_url = "{url}", env_key = "OPENAI_API_KEY" }}
            check_for_update_on_startup = false
            analytics.enabled = false
            features = {{ plugins = false, apps = false }}
        """
        trial.write(".codex/config.toml", settings)
        return trial.run("codex", "exec", "--skip-git-repo-check", TASK)

    return trial.agent("exec_command", {"cmd": "cat note.txt"}, run) + trial.image("view_image", "path", run)


def claude(trial: Trial) -> str:
    def run(url: str) -> str:
        variables = {"ANTHROPIC_BASE_URL": url.removesuffix("/v1"), "ANTHROPIC_AUTH_TOKEN": KEY}
        return trial.run("claude", "-p", TASK, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1", **variables)

    return trial.agent("Read", {"file_path": str(trial.note)}, run) + trial.image("Read", "file_path", run)


def opencode(trial: Trial) -> str:
    def run(url: str) -> str:
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": url, "apiKey": KEY}}
        provider["models"] = {"m": {"modalities": {"input": ["text", "image"]}}}
        settings = json.dumps({"provider": {"strata": provider}, "model": "strata/m", "share": "disabled"})
        off = {
            f"OPENCODE_DISABLE_{it}": "1" for it in ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"]
        }
        return trial.run("opencode", "run", TASK, OPENCODE_CONFIG_CONTENT=settings, npm_config_offline="true", **off)

    return trial.agent("read", {"filePath": str(trial.note)}, run) + trial.image("read", "filePath", run)


def qwen(trial: Trial) -> str:
    def run(url: str) -> str:
        settings = {"general": {"enableAutoUpdate": False}, "privacy": {"usageStatisticsEnabled": False}}
        model = {"generationConfig": {"modalities": {"image": True}}}
        trial.write(".qwen/settings.json", json.dumps({**settings, "model": model}))
        return trial.run("qwen", "--auth-type", "openai", "-p", TASK, OPENAI_BASE_URL=url, OPENAI_MODEL="strata")

    return trial.agent("read_file", {"file_path": str(trial.note)}, run) + trial.image("read_file", "file_path", run)


def pydantic_ai(trial: Trial) -> str:
    def run(url: str) -> str:
        return trial.run(sys.executable, "-c", PYDANTIC_AGENT, TASK, OPENAI_BASE_URL=url)

    return trial.agent("read", {"path": "note.txt"}, run)


def guidellm(trial: Trial) -> str:
    with trial.serve(trial.model, "--batch=2", "--max-context=2048") as url:
        options = {
            "backend": f"openai_http,target={url},api_key={KEY}",
            "tokenizer": f"huggingface_auto,model={trial.model}",
            "profile": "concurrent,streams=2",
            "constraint": "max_requests,count=6",
            "data": "synthetic_text,prompt_tokens=32,output_tokens=8",
            "output": "json,path=report.json",
        }
        trial.run("guidellm", "run", *(f"--{name}=kind={value}" for name, value in options.items()))
    # It exits with 0 even if every request failed.
    requests = json.loads((trial.home / "report.json").read_text())["benchmarks"][0]["requests"]
    lengths = [request["output_tokens"] for request in requests["successful"]]
    assert lengths == [8] * 6 and not requests["errored"], requests
    return "6 of 6 requests succeeded"


def lm_eval(trial: Trial) -> str:
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS]
    trial.write("tasks/rows.jsonl", "\n".join(rows))
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": "tasks/rows.jsonl"}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "question"}
    trial.write("tasks/own.yaml", json.dumps({**task, "doc_to_choice": "choices", "doc_to_target": 0}))

    def scores(kind: str, arguments: str) -> list[tuple[float, str]]:
        """Each continuation's log-likelihood, and whether it is the greedy one."""
        flags = ["--tasks=own", "--include_path=tasks", "--batch_size=4", "--device=cpu", "--log_samples"]
        trial.run("lm-eval", "run", "--model", kind, "--model_args", arguments, *flags, "--output_path", kind)
        [samples] = (trial.home / kind).rglob("samples_*.jsonl")
        pairs = [pair for line in samples.read_text().splitlines() for pair in json.loads(line)["filtered_resps"]]
        return [(float(score), is_greedy) for score, is_greedy in pairs]

    exact = trial.home / "f32.gguf"
    trial.run(trial.strata, "convert", "--model", trial.model, "--type=F32", "--output", exact)
    with trial.serve(exact, "--backend=cpu", "--max-context=2048") as url:
        ours = scores("local-completions", f"base_url={url}/v1/completions,model={trial.model}")
    pairs = list(zip(ours, scores("hf", f"pretrained={trial.model},dtype=float32"), strict=True))
    worst = max(abs(one[0] - other[0]) for one, other in pairs)
    assert len(pairs) == 3 * len(QUESTIONS) and worst < TOLERANCE and all(a[1] == b[1] for a, b in pairs), pairs
    return f"{len(pairs)} log-likelihoods are within {worst:.4f} nats of those of transformers"


def main() -> None:
    clients = {client.__name__: client for client in [codex, claude, opencode, qwen, pydantic_ai, guidellm, lm_eval]}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strata", type=Path)
    parser.add_argument("model", type=Path, help="the folder of a small model, such as SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=clients, default=list(clients))
    arguments = parser.parse_args()
    failed = False
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as home:
            trial, start = (
                Trial(str(arguments.strata.resolve()), arguments.model.resolve(), Path(home)),
                time.monotonic(),
            )
            try:
                outcome = clients[name](trial)
            except (AssertionError, OSError, subprocess.TimeoutExpired) as error:
                outcome, failed = f"FAILED: {error}", True
        print(f"{name} ({time.monotonic() - start:.0f} s): {outcome}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
