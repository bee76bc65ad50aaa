"""Print one table of some runs' scores: python examples/compare.py runs/sweep/*

Runs that differ only in --seed share a line, with the mean and the standard deviation of their scores.
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

USUAL_METRICS = ["auc", "accuracy", "mae", "rmse", "ndcg", "nmll"]
# These say where and how a run goes, and not what it learns.
OTHER_FLAGS = """seed output_dir restart max_minutes stop_after_steps checkpoint_seconds threads forcecpu forcecuda
    gpu_ids silent tensorboard profile allow_edits"""


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def mean_and_deviation(scores: list[float | None]) -> str:
    found = [score for score in scores if score is not None]
    if len(found) > 1:
        return f"{statistics.mean(found):.4g} +-{statistics.stdev(found):.2g}"
    return f"{found[0]:.4g}" if found else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--metric", help="A score's name in summary.json. By default it is the runs' usual one.")
    args = parser.parse_args()

    runs = []
    for folder in args.folders:
        settings = read(folder / "config.json").get("settings")
        if settings:
            runs.append((settings, read(folder / "summary.json")))
        else:
            print(f"{folder} holds no run yet")
    names = dict.fromkeys(name for settings, _ in runs for name in settings if name not in OTHER_FLAGS.split())
    flags = [name for name in names if len({str(settings.get(name)) for settings, _ in runs}) > 1]
    groups = defaultdict(list)
    for settings, summary in runs:
        groups[tuple(str(settings.get(name)) for name in flags)].append(summary)
    scored = [name for _, summary in runs for part in ("valid", "test") for name in summary.get(part, {})]
    metric = args.metric or next((name for name in [*USUAL_METRICS, *scored] if name in scored), "score")

    table = [[*flags, "finished", f"valid {metric}: network", "served", f"test {metric}: network", "served"]]
    for values, summaries in groups.items():
        finished = [summary for summary in summaries if summary.get("status") == "finished"]
        networks = [summary.get("network", summary) for summary in finished]  # without a partner, it is what is served
        row = [*values, f"{len(finished)} of {len(summaries)}"]
        for part in ("valid", "test"):
            for models in (networks, finished):
                row.append(mean_and_deviation([model[part].get(metric) for model in models]))
        table.append(row)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.rjust, row, widths)))


if __name__ == "__main__":
    main()
