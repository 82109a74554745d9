"""Measures what lookup drafts gain on a file edit and cost in plain chat.

    python draft_speed.py STRATA [ENGINE FLAGS...]

It starts one server with `--spec 1` and one with drafts, asks them in turn, and prints their decode rates.
"""

import statistics
import sys
from typing import Any

from serving import mean_ratio, post, server

# Pairs of requests for each task. Chat needs many, since its bound is a few percent.
PAIRS = {"file edit": 12, "chat": 96}

SOURCE = '''def read_orders(path):
    """Return the orders in a CSV file, as dictionaries."""
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    orders = []
    for row in rows:
        if not row["quantity"]:
            continue
        orders.append({"item": row["item"], "cost": float(row["price"]) * int(row["quantity"])})
    return orders


def total_by_item(orders):
    totals = {}
    for order in orders:
        totals[order["item"]] = totals.get(order["item"], 0.0) + order["cost"]
    return totals


def print_report(path):
    for item, total in sorted(total_by_item(read_orders(path)).items()):
        print(f"{item:20} {total:10.2f}")
'''

TASKS = {
    "file edit": [f'```python\n{SOURCE}```\n\nRewrite this file with the key "cost" renamed to "amount".'],
    "chat": [
        "Why is the sky blue?",
        "Suggest a plan for a weekend in Lisbon.",
        "How does a hash table work?",
        "Compare trains and planes for a trip of 800 km.",
        "How do I bake a simple loaf of bread?",
        "Write a short story about a lighthouse keeper.",
        "What caused the fall of the Roman Empire?",
        "Give me advice for a first job interview.",
    ],
}
MAX_TOKENS = {"file edit": 200, "chat": 128}


def timings(url: str, prompt: str, max_tokens: int) -> Any:
    request = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": max_tokens}
    return post(f"{url}/v1/chat/completions", request)["timings"]


def main() -> None:
    strata, *flags = sys.argv[1:]
    with server(strata, [*flags, "--spec", "1"]) as plain, server(strata, flags) as drafting:
        for task, prompts in TASKS.items():
            runs: dict[str, list[Any]] = {plain: [], drafting: []}
            for index in range(PAIRS[task]):
                # Each prompt is asked in both orders.
                prompt = prompts[index // 2 % len(prompts)]
                for url in [plain, drafting] if index % 2 else [drafting, plain]:
                    runs[url].append(timings(url, prompt, MAX_TOKENS[task]))
            without, drafted = ([run["predicted_per_second"] for run in runs[url]] for url in (plain, drafting))
            ratios = [b / a for a, b in zip(without, drafted, strict=True)]
            accepted, tried = (sum(run[key] for run in runs[drafting]) for key in ("draft_n_accepted", "draft_n"))
            print(
                f"{task}: {statistics.median(without):.1f} tok/s without drafts, {statistics.median(drafted):.1f} with;"
                f" ratio {mean_ratio(ratios)}; {accepted} of {tried} drafts accepted"
            )


if __name__ == "__main__":
    main()
