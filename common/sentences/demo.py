"""Generated reviews for the demo. The verdict is in the last clause, and "not" reverses it, so word order decides."""

from pathlib import Path

import numpy as np

from common import files

THINGS = ["film", "plot", "cast", "music", "ending", "script"]
LABELS = ["negative", "positive"]
ADJECTIVES = [["dull", "weak", "awful", "flat"], ["great", "fine", "moving", "clever"]]  # for each label
REVIEWS = {"train": 2000, "test": 500}


def write_demo(folder: Path) -> list[str]:
    """Write a training and a test file, and return their paths."""
    random = np.random.default_rng(0)
    paths = [folder / f"demo_{part}.csv" for part in REVIEWS]
    for path, count in zip(paths, REVIEWS.values(), strict=True):
        files.write_text(path, "text,label\n" + "".join(_review(random) for _ in range(count)))
    return list(map(str, paths))


def _review(random: np.random.Generator) -> str:
    """A line of the table."""
    distraction, verdict = random.integers(0, 2, 2)
    negated = random.random() < 0.3
    opening = f"the {random.choice(THINGS)} is {random.choice(ADJECTIVES[distraction])} but "
    if not random.integers(2):
        opening = ""
    thing = random.choice(THINGS)
    judgement = random.choice(ADJECTIVES[verdict ^ negated])
    if negated:
        judgement = f"not {judgement}"
    return f"{opening}the {thing} is {judgement},{LABELS[verdict]}\n"
