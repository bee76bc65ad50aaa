"""Seeded damage to a sound file of each format: the answer is a result or a clear error, never a traceback."""

import json
import os
import pickle
import random
import re
import shutil
from pathlib import Path

import pytest
from rdkit import Chem

import prepare_graphs
import train_autoencoder
import train_autofis
import train_gp
import train_graph
import train_textnas
from common import clicks as clicks_face
from common.errors import InputError
from common.graphs.arrays import load_npz
from common.regression.reading import read_table
from common.run import Run
from common.sentences.pretrained import read_vectors
from common.tables.options import ReadOptions
from common.upstream import ahgp, paddle_rec
from tests.helpers import GOLDEN, click_data, write
from tests.trainers import click_rows, molecule_rows, rating_rows, regression_rows, sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")
ROUNDS = int(os.environ.get("FLAT_TRAINERS_ROUNDS", "25"))
ODD = [
    *(bytes([c]) for c in b'"\n\r\t ,;:|()[]{}-0\0\xff'),
    b"1e999",
    b"9" * 30,
    b"nan",
    b"null",
    b"[]",
    b"-1",
    b"\\ud800",
    b"true",
]
MOLECULE = Chem.MolToMolBlock(Chem.MolFromSmiles("CC=O")) + "> <y>\n1.5\n\n$$$$"
GRAPH = {"id": 1, "nodes": ["a", "b"], "features": [[1, 2], [3, 4]], "edges": [[0, 1, "x"]], "y": 2}
LOADER = {"train": "rows.csv", "label": "click", "denseFeatureNames": ["price"]}
LOADER |= {"sparseSegments": [{"inputs": [{"name": "site", "mod": 9, "offset": 2}]}]}
TU = {"A": ["1, 2", "2, 1", "3, 4"], "graph_indicator": "1122", "graph_labels": "01", "node_labels": "0110"}


def ratings(flags):
    train_autoencoder.ratings.load(train_autoencoder.build_parser().resolve(flags))


def clicks(flags):
    click_data(flags)


def fields(flags):
    args = train_autofis.parse_flags(flags)
    run = Run(args, "test", __file__)
    train_autofis.check_data(paddle_rec.load(args, run) or clicks_face.load(args, run, {}))


def texts(flags):
    args = train_textnas.parse_flags(flags)
    train_textnas.load_data(args, None, {})
    train_textnas.choose_architecture(args)
    if args.embedding_path:
        read_vectors(Path(args.embedding_path), {"a": 2, "b": 3}, False)


def molecules(flags):
    train_graph.load_data(train_graph.parse_flags(flags), None)


def sets(flags):
    args = train_gp.parse_flags(flags)
    if args.fit:
        read_table(args.fit, ReadOptions(), args.target, args.ignore)
    else:
        ahgp.load_sets(args, "train")


CASES = {  # the file to damage: its lines, or the file to copy; who reads it; flags
    "ratings.csv": (rating_rows(0)[:20], ratings, "--train_data ratings.csv"),
    "clicks.csv": (click_rows(0)[:20], clicks, "--train_data clicks.csv"),
    "clicks.svm": ([f"{n % 2} {n % 3}:1 7:0.{n}" for n in range(9)], clicks, "--train_data clicks.svm"),
    "loader.json": ([json.dumps(LOADER)], clicks, "--loaderConfig loader.json"),
    "ids/a_x.txt": (["1 5", "2 6", "1 6"], fields, "--train_data_dir ids --input_size 9"),
    "autofis.yaml": (GOLDEN / "autofis/config.yaml", train_autofis.parse_flags, "-m autofis.yaml"),
    "texts.csv": (sentence_rows(0)[:12], texts, "--train_data texts.csv"),
    "trees.txt": (GOLDEN / "textnas/data/sst/trees/train.txt", texts, "--train_data trees.txt"),
    "labelled.txt": (["__label__a one two", "__label__b three"], texts, "--train_data labelled.txt"),
    "texts.jsonl": ([json.dumps({"text": "a b", "label": n}) for n in range(3)], texts, "--train_data texts.jsonl"),
    "arc.json": (GOLDEN / "textnas/model_arc.json", texts, "--train_data sound.txt --child_fixed_arc arc.json"),
    "vectors.txt": (["2 3", "a 1 2 3", "b 4 5 6"], texts, "--train_data sound.txt --embedding_path vectors.txt"),
    "smiles.csv": (molecule_rows(0)[:6], molecules, "--train_data smiles.csv"),
    "a.sdf": ([MOLECULE] * 2, molecules, "--train_data a.sdf"),
    "graphs.jsonl": ([json.dumps(GRAPH)] * 2, molecules, "--train_data graphs.jsonl"),
    **{f"tu/X_{part}.txt": (lines, molecules, "--train_data tu") for part, lines in TU.items()},
    "prepared.npz": (None, lambda _: load_npz(Path("prepared.npz")), ""),
    "pickles/QM8_preprocess_train_0000000.p": (None, molecules, "--data_path pickles --model GCN"),
    "graph.yaml": (GOLDEN / "graph/tiny_lanczos_net.yaml", train_graph.parse_flags, "-c graph.yaml"),
    "table.csv": (regression_rows(0)[:9], sets, "--fit table.csv"),
    "sets/a_train_0.p": (None, sets, "--data_path sets"),
    "gp.yaml": (GOLDEN / "gp/config.yaml", train_gp.parse_flags, "-c gp.yaml"),
}


def write_sound_files():
    for name, (content, _, _) in CASES.items():
        if content:
            shutil.copy(content, name) if isinstance(content, Path) else write(name, content)
    write("rows.csv", click_rows(0)[:20])
    write("ids/a_y.txt", "010")
    write("sound.txt", ["x a", "y b"])
    shutil.copytree(GOLDEN / "graph/preprocessed", "pickles")
    prepare_graphs.main(["graphs.jsonl", "prepared.npz"])
    one = {key: value.numpy() for key, value in next(ahgp.generate(0, 1, (2, 2), 3)).items()}
    one["nmll_test"] = one.pop("nmll_2")
    Path(write("sets/a_train_0.p", [])).write_bytes(pickle.dumps(one))


def damaged(content, chance):
    """Cut short, or with a byte or a word replaced, once or twice."""
    for _ in range(chance.randint(1, 2)):
        start = chance.randrange(len(content) + 1)
        end = chance.choice([start, start + 1, start + re.match(rb"[\w.]*", content[start:]).end(), start + 20])
        content = content[:start] + chance.choice([b"", *ODD]) + (content[end:] if chance.random() < 0.9 else b"")
    return content


@pytest.mark.parametrize("name", CASES)
def test_damage_gives_a_result_or_a_clear_error(name):
    write_sound_files()
    (_, read, flags), sound, chance, refused = CASES[name], Path(name).read_bytes(), random.Random(0), 0
    read(flags.split())
    for _ in range(ROUNDS):
        Path(name).write_bytes(damaged(sound, chance))
        try:
            read(flags.split())
        except InputError:
            refused += 1
    assert refused
