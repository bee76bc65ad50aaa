"""A generated click log with a planted signal."""

from pathlib import Path

import numpy as np

from common import files

DEMO_FIELDS = ["site", "app", "device", "country", "browser", "banner", "advertiser", "weekday"]
DEMO_PAIRS = [("site", "banner"), ("device", "advertiser"), ("country", "weekday")]
VALUES = 12  # of each field
ROWS = 25_000
TRAINING_ROWS = 20_000


def write_demo(folder: Path) -> tuple[str, str]:
    """Write a training and a test file, and return their paths.

    Each column has an effect of its own, and of the 45 pairs of columns only DEMO_PAIRS act together.
    """
    train = folder / "demo_train.csv"
    test = folder / "demo_test.csv"
    if not (train.exists() and test.exists()):
        header = ",".join(["id", "click", "price", "visits", *DEMO_FIELDS]) + "\n"
        lines = _lines()
        files.write_text(train, header + "".join(lines[:TRAINING_ROWS]))
        files.write_text(test, header + "".join(lines[TRAINING_ROWS:]))
    return str(train), str(test)


def _lines() -> list[str]:
    random = np.random.default_rng(0)
    values = {name: random.integers(0, VALUES, ROWS) for name in DEMO_FIELDS}
    price = random.lognormal(1, 1, ROWS).round(2)
    visits = random.geometric(0.2, ROWS)
    logits = -1.2 - 0.6 * np.log(price + 0.1) + 0.5 * np.log(visits)
    logits += sum(random.normal(0, 0.3, VALUES)[column] for column in values.values())
    signs = [-1, 1] * (VALUES // 2)
    for first, second in DEMO_PAIRS:
        logits += random.permutation(signs)[values[first]] * random.permutation(signs)[values[second]]
    clicks = (random.logistic(size=ROWS) < logits).astype(int)
    columns = [range(ROWS), clicks, price, visits]
    for name, column in values.items():
        columns.append([f"{name}{value}" for value in column])
    return [",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True)]
