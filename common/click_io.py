"""The files that both click trainers write: the demo's log, and predictions."""

import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from common import click_columns, click_scores, clicks, files, log, predictions
from common.click_rows import Arrays, Encoder, Rows, select

__all__ = ["DEMO_PAIRS", "Block", "block_logits", "predict", "read_blocks", "use_demo_data"]

Block = tuple[dict[str, list[str]], Arrays]
DEMO_FIELDS = "site app device country browser banner advertiser weekday".split()
DEMO_PAIRS = [("site", "banner"), ("device", "advertiser"), ("country", "weekday")]


def use_demo_data(args: Namespace, folder: Path) -> None:
    """Write a click log with a planted signal, and point the data flags at it. Each column has an effect of its own,
    and of the 45 pairs of columns only DEMO_PAIRS act together."""
    args.train_data, args.test_data = str(folder / "demo_train.csv"), str(folder / "demo_test.csv")
    if Path(args.train_data).exists() and Path(args.test_data).exists():
        return
    random, rows = np.random.default_rng(0), 25_000
    values = {name: random.integers(0, 12, rows) for name in DEMO_FIELDS}
    price, visits = random.lognormal(1, 1, rows).round(2), random.geometric(0.2, rows)
    logits = -1.2 - 0.6 * np.log(price + 0.1) + 0.5 * np.log(visits)
    logits += sum(random.normal(0, 0.3, 12)[column] for column in values.values())
    for first, second in DEMO_PAIRS:
        logits += random.permutation([-1, 1] * 6)[values[first]] * random.permutation([-1, 1] * 6)[values[second]]
    columns = [range(rows), (random.logistic(size=rows) < logits).astype(int), price, visits]
    columns += [[f"{name}{value}" for value in column] for name, column in values.items()]
    header = ",".join(["id", "click", "price", "visits", *DEMO_FIELDS]) + "\n"
    lines = [",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True)]
    files.write_text(Path(args.train_data), header + "".join(lines[:20_000]))
    files.write_text(Path(args.test_data), header + "".join(lines[20_000:]))


def read_blocks(path: str, encoder: Encoder, args: Namespace) -> Iterator[Block]:
    """A file's rows, with or without labels, each block with its named id columns."""
    schema, encode, cells, unknown = encoder["schema"], clicks.encode(encoder), 0, 0
    unknown_rows = np.cumsum([0, *encoder["sizes"]])[: len(encoder["values"])]
    for chunk in click_columns.read(path, args, schema):
        block = encode(chunk)
        categories = block["ids"][:, : len(unknown_rows)]
        cells, unknown = cells + categories.size, unknown + (categories == unknown_rows).sum()
        names = {schema["names"][column]: column for column in schema["ids"] if column in chunk.places}
        yield {name: chunk.texts(column) for name, column in names.items() if name}, block
    if cells:
        log.info(f"{unknown / cells:.1%} of the categorical cells were rare or unseen in training")


def block_logits(logits_of: click_scores.Logits, block: Arrays) -> np.ndarray:
    rows = Rows(select(block, np.ones(len(block["label"]), bool)))
    return np.concatenate([logits_of(rows.take(slice(at, at + 2000))) for at in range(0, len(rows), 2000)])


def predict(
    args: Namespace, encoder: Encoder, blocks: Iterator[Block], logits_of: click_scores.Logits, rate: float = 1.0
) -> None:
    """A click probability for each row, after its id columns or else its number. Scores the rows that have labels."""
    path, first, scored, done = predictions.output_path(args), next(blocks), [], 0
    with predictions.writer(path, [*(first[0] or ["row"]), "prediction"]) as write:
        for ids, block in itertools.chain([first], blocks):
            logits = block_logits(logits_of, block)
            names: list[Sequence[object]] = [ids.get(name, [""] * len(logits)) for name in first[0]]
            names = names or [range(done + 1, done + len(logits) + 1)]
            write(zip(*names, click_scores.probabilities(logits, rate).astype(np.float32), strict=True))
            scored.append(click_scores.table(logits, block)[:, ~np.isnan(block["label"])])
            done += len(logits)
    if (labelled := np.concatenate(scored, axis=1)).size:
        constant = click_scores.baseline(Rows({"label": labelled[1], "weight": labelled[2]}), encoder, rate)
        log.scores(click_scores.score(labelled, rate), "constant", constant)
