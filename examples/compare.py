"""Print the status and validation scores of some runs: python examples/compare.py runs/sweep/*"""

import json
import sys
from pathlib import Path

for folder in sys.argv[1:]:
    path = Path(folder, "summary.json")
    summary = json.loads(path.read_text() if path.exists() else '{"status": "not started", "valid": {}}')
    print(folder, summary["status"], *(f"{name}={v:.5g}" for name, v in summary["valid"].items() if v is not None))
