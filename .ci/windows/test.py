"""Runs the Windows programs under Wine: the CPU back end, the server, and an experiment with a boot that is killed.

Usage: test.py FOLDER, which holds strata.exe and strata-bench.exe. WINEPREFIX should name a folder of its own.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
import urllib.request
from pathlib import Path

PROGRAMS = Path(sys.argv.pop(1)).absolute()
PATIENCE = 300
ENGINE = ["--backend", "cpu", "--threads", "2"]


def servers_of(folder: Path) -> list[int]:
    """The Linux processes of the servers that were started in this folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if b"serve" in (process / "cmdline").read_bytes().split(b"\0") and (process / "cwd").resolve() == folder:
                found.append(int(process.name))
        except OSError:
            continue
    return found


class UnderWine(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        self.run_program("strata", "synth", "--model", "tiny-qwen4exp", "--mtp", "--output", "tiny.gguf")

    def start(self, program: str, *words: str) -> subprocess.Popen[str]:
        command = ["wine", str(PROGRAMS / f"{program}.exe"), *words]
        pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
        process = subprocess.Popen(command, cwd=self.folder, stdin=nothing, stdout=pipe, stderr=pipe, text=True)
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def run_program(self, program: str, *words: str) -> str:
        process = self.start(program, *words)
        output, log = process.communicate(timeout=PATIENCE)
        self.assertEqual(process.returncode, 0, output + log)
        return output

    def start_experiment(self) -> subprocess.Popen[str]:
        """Returns in the first measured boot, once its server has answered."""
        flags = ["--model", "tiny.gguf", "--arms", "default,f16", "--cells", "300", "--boots", "2", "--out", "results"]
        process, began = self.start("strata-bench", "--quick", "--no-parity", *flags, "--", *ENGINE), time.monotonic()
        while not any('"ready"' in path.read_text() for path in self.folder.glob("results/*/requests.jsonl")):
            if process.poll() is not None or time.monotonic() - began > PATIENCE:
                process.kill()
                self.fail(process.communicate()[1])
            time.sleep(0.01)
        return process

    def test_the_cpu_back_end_agrees_with_the_reference(self) -> None:
        flags = ["run", "--model", "tiny.gguf", "--temperature", "0", "--max-tokens", "4", "Hello"]
        cpu, reference = (self.run_program("strata", *flags, "--backend", name) for name in ["cpu", "reference"])
        self.assertTrue(cpu.strip())
        self.assertEqual(cpu, reference)

    def test_the_server_answers(self) -> None:
        server = self.start("strata", "serve", "tiny.gguf", "--port", "0", *ENGINE)
        assert server.stderr
        url = next(line.split()[-1] for line in server.stderr if "listening on" in line)
        request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "ignore_eos": True}
        with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(request).encode(), PATIENCE) as reply:
            self.assertEqual(json.load(reply)["usage"]["completion_tokens"], 8)

    def test_a_killed_boot_is_reported_and_no_process_is_left(self) -> None:
        experiment = self.start_experiment()
        [server] = servers_of(self.folder)
        os.kill(server, signal.SIGKILL)
        _, log = experiment.communicate(timeout=PATIENCE)
        self.assertEqual(experiment.returncode, 1, log)
        [records] = self.folder.glob("results/*/requests.jsonl")
        outcomes = [line["outcome"] for line in map(json.loads, records.read_text().splitlines()) if "outcome" in line]
        self.assertEqual(outcomes, ["crashed", "completed", "completed", "completed"])
        self.assertEqual(servers_of(self.folder), [])
        self.run_program("strata-bench", "check", str(records.parent.relative_to(self.folder)))

    def test_a_killed_harness_takes_its_server_along(self) -> None:
        experiment = self.start_experiment()
        self.assertTrue(servers_of(self.folder))
        experiment.kill()
        began = time.monotonic()
        while servers_of(self.folder) and time.monotonic() - began < 30:
            time.sleep(0.1)
        self.assertEqual(servers_of(self.folder), [])


if __name__ == "__main__":
    unittest.main()
