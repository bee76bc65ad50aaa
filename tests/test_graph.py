"""The molecules and graphs that people bring, and what a prediction must not depend on."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from rdkit import Chem

import prepare_graphs
import train_graph as trainer
from common import graphs
from tests.helpers import column, load, runner, table, write
from tests.trainers import molecule_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")
run = runner(trainer)
ROWS = molecule_rows(0)
SMILES = [row.split(",")[1] for row in ROWS[1:]]
SMALL = "--hidden_dim 16 --max_epoch 2"
# Symmetry gives equal eigenvalues, here also across the cut at 20.
AWKWARD = [
    "C",
    "[Na+].[Cl-]",
    "c1ccccc1O",
    "CC(C)(C)C(C(C)(C)C)(C(C)(C)C)C(C(C)(C)C)(C(C)(C)C)C(C)(C)C",
    "C1" + "C" * 22 + "N1",
]


def prepare(flags):
    assert prepare_graphs.main(flags.split()) == 0
    return graphs.load(Path(flags.split()[1]))


@pytest.mark.parametrize("model", list(trainer.MODELS)[1:])
def test_a_prediction_depends_on_neither_batch_nor_reload_nor_atom_order(model, capsys):
    lines, other = ["smiles", *AWKWARD, *SMILES[:6]], "--agg_func LSTM --dropout 0.1"
    summary = run(f"--train_data {write('a.csv', ROWS)} --test_data a.csv {SMALL} --model {model} {other}")
    run("--predict a.csv")
    assert f"mae={summary['test']['mae']:.5g}" in capsys.readouterr().out.splitlines()[-1]
    run(f"--predict {write('new.csv', lines)}")
    together = column()
    run(f"--predict {write('new.csv', [lines[0], *lines[:0:-1]])} --test.batch_size 1")
    assert column()[::-1] == pytest.approx(together, abs=1e-5) and len(set(np.round(together, 4))) > 5
    if model not in ("AdaLanczosNet", "GraphSAGE", "GPNN"):
        shuffled = [Chem.MolToRandomSmilesVect(Chem.MolFromSmiles(s), 1, randomSeed=3)[0] for s in lines[1:]]
        run(f"--predict {write('new.csv', ['smiles', *shuffled])}")
        assert column() == pytest.approx(together, abs=1e-5) and shuffled != lines[1:]


@pytest.mark.parametrize("model", list(trainer.MODELS)[1:])
def test_a_batch_split_as_by_data_parallel_gives_the_same(model):
    args = trainer.parse_flags(f"--train_data {write('a.csv', ROWS[:20])} {SMALL} --model {model}".split())
    data = trainer.load_data(args, None, {})
    net, batch = trainer.build_model(vars(args), data.encoder).eval(), data.parts["training"].batch(np.arange(7))
    parts = [dict(zip(batch, part, strict=True)) for part in zip(*(t.chunk(3) for t in batch.values()), strict=True)]
    torch.testing.assert_close(torch.cat([net(part) for part in parts]), net(batch))


def test_a_batch_computed_in_pieces_has_the_same_gradient(monkeypatch):
    args = trainer.parse_flags(f"--train_data {write('a.csv', ROWS)} {SMALL}".split())
    data, gradients = trainer.load_data(args, None, {}), []
    learner = trainer.Learner(trainer.build_model(vars(args), data.encoder), data, args)
    for cells in (trainer.MAX_CELLS, 200):
        monkeypatch.setattr(trainer, "MAX_CELLS", cells)
        learner.step(np.arange(20), 0, 0)
        gradients.append([parameter.grad for parameter in learner.model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("smiles", [SMILES[:20], ["C"], ["CC", "[Na+]"]])
def test_sharing_the_rare_channels_changes_nothing(smiles, monkeypatch):
    lines = ["smiles,y", *(f"{s},{n / 3}" for n, s in enumerate(smiles * 3))]
    args = trainer.parse_flags(
        f"--train_data {write('a.csv', lines)} {SMALL} --valid_fraction 0 --task regression".split()
    )
    data, found = trainer.load_data(args, None, {}), []
    learner = trainer.Learner(trainer.build_model(vars(args), data.encoder), data, args)
    for fewest in (1, 99):
        monkeypatch.setattr(trainer.RareChannels, "FEWEST", fewest)
        loss = learner.step(np.arange(len(lines) - 1), 0, 0)
        found.append([torch.tensor(loss), *(parameter.grad for parameter in learner.model.parameters())])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("flags", ["--preset paper", "--preset paper --num_eig_vec 7", "--short_diffusion_dist 0,2"])
def test_merging_twins_changes_nothing(flags):
    lines = ["smiles,y", *(f"{s},{n / 3}" for n, s in enumerate(AWKWARD + SMILES[:15]))]
    flags = f"--train_data {write('a.csv', lines)} {SMALL} {flags} --features elements --valid_fraction 0"
    data, found = trainer.load_data(args := trainer.parse_flags(flags.split()), None, {}), []
    learner = trainer.Learner(trainer.build_model(vars(args), data.encoder), data, args)
    assert learner.train.sizes[0] == 2 and learner.train.sizes[1] == 2  # methane's hydrogens merge, two ions do not
    for _ in range(2):
        loss = learner.step(np.arange(20), 0, 0)
        found.append([torch.tensor(loss), *(parameter.grad for parameter in learner.model.parameters())])
        learner.train.per_node.pop("twin", None)
    torch.testing.assert_close(*found)


def test_bad_rows_are_counted_in_training_and_stay_in_predictions(capsys):
    rows = [*ROWS[:50], "bad,C1CC(,1", "none,,1", "blank,CCO,", "ion,[Na+],2", *ROWS[50:]]
    run(f"--train_data {write('a.csv', rows)} {SMALL}")
    assert "2 of 154 graphs skipped, first number 50 (bad, C1CC(" in (err := capsys.readouterr().err)
    assert "skipped 1 graphs without a label" in err
    run(f"--predict {write('new.csv', ['SMILES,id', 'CCO,a', 'C1CC(,b', 'C[Si](C)C,c', 'CC(=O)[O-].[Na+],d'])}")
    found = [(row["id"], bool(row["prediction"]), row["note"][-10:]) for row in table()]
    assert found[:3] == [("a", True, ""), ("b", False, "d molecule"), ("c", True, "n training")] and found[3][1]
    run(f"--predict {write('new.csv', ['smiles', 'C1CC('])}")
    assert not table()[0]["prediction"]


def test_several_targets_with_gaps_and_repeated_names_keep_their_units(capsys):
    rows = [f"{s},{1e6 + 1000 * len(s)},{'' if n % 3 else -len(s) / 1000},x{n}" for n, s in enumerate(SMILES)]
    run(f"--train_data {write('a.csv', ['mol,y,y,remark', *rows])}", 2)
    assert "--target all, or some of: y, y_2" in capsys.readouterr().err
    summary = run("--train_data a.csv --target all --hidden_dim 16 --max_epoch 15")
    assert summary["valid"]["mae"] < summary["baseline"]["mae"] / 2
    run("--predict a.csv")
    assert np.mean(column("prediction_y")) == pytest.approx(1e6 + 1000 * np.mean([*map(len, SMILES)]), abs=1000)
    assert -0.02 < np.mean(column("prediction_y_2")) < 0 and len(table("out/targets.csv")) == 2


@pytest.mark.parametrize(
    "header, label, names",
    [
        ("active", lambda s: ["no", "yes"]["N" in s], ["prediction", "p_no", "p_yes"]),
        (
            "kind",
            lambda s: "amine" if "N" in s else "oxy" if "O" in s else "plain",
            ["prediction", "p_amine", "p_oxy", "p_plain"],
        ),
        (
            "n,o",
            lambda s: f"{'N' in s:d},{'' if len(s) % 3 == 0 else int('O' in s)}",
            ["prediction_n", "p_n_0", "p_n_1"],
        ),
    ],
)
def test_classification(header, label, names):
    lines = [f"smiles,{header}", *(f"{s},{label(s)}" for s in SMILES)]
    scores = run(f"--train_data {write('a.csv', lines)} --target all --hidden_dim 16 --max_epoch 25 --lr 0.01")["valid"]
    assert scores["accuracy"] > 0.9 and scores.get("auc", 0) > (0.95 if header != "kind" else -1)
    run(f"--predict {write('new.csv', ['smiles', 'CCN'])}")
    assert list(table()[0])[1 : 1 + len(names)] == names and table()[0][names[0]] in ("yes", "amine", "1")


@pytest.mark.parametrize(
    "name, lines, flags, first",
    [
        ("new.smi", ["CCO ethanol"], "", {"smiles": "CCO", "name": "ethanol"}),
        ("new.csv", ["Name,MW,canonical_smiles", "a,46,CCO"], "", {"Name": "a", "canonical_smiles": "CCO"}),
        ("new.csv", ["smiles,parent", "C,CCO"], "--smiles_column parent", {"parent": "CCO"}),
        ("new.csv", ["structure", "CCO"], "", {"structure": "CCO"}),
    ],
)
def test_a_file_to_predict_may_have_other_columns(name, lines, flags, first):
    run(f"--train_data {write('a.csv', [row.partition(',')[2] for row in ROWS])} {SMALL}")
    run(f"--predict {write(name, lines)} {flags}")
    assert len(column()) == 1 and table()[0].items() >= first.items()


def test_an_assay_without_a_hit_is_still_classified():
    lines = ["smiles,a,b", *(f"{s},{'N' in s:d},0" for s in SMILES)]
    assert "auc" in run(f"--train_data {write('a.csv', lines)} --target all {SMALL}")["valid"]


def test_auc_counts_ties_as_half():
    chances = np.array([0.1, 0.4, 0.4, 0.8])
    assert trainer.score_target(np.stack([1 - chances, chances], 1), np.array([0, 0, 1, 1]))["auc"] == 3.5 / 4


def test_upstreams_features():
    found = prepare(f"{write('a.smi', ['C=CC=O 1', 'c1ccccc1[Te]C 2'])} a.npz --features elements")
    assert found.nodes[:8].tolist() == [0, 0, 0, 2, 29, 29, 29, 29] and 43 in found.nodes and not found.features.size
    assert np.bincount(found[[0]].edges[:, 2]).tolist() == [5, 2, 0, 0, 3]
    assert np.bincount(found[[1]].edges[:, 2])[[3, 5]].tolist() == [6, 6]


def test_an_sdf_gives_what_the_table_gives():
    records = [
        f"{Chem.MolToMolBlock(Chem.MolFromSmiles(s))}> <y>\n{y}\n\n$$$$"
        for _, s, y in (r.split(",") for r in ROWS[1:9])
    ]
    from_sdf = prepare(f"{write('a.sdf', [*records, 'broken', '', '', '> <y>', '1', '', '$$$$'])} a.npz")
    assert from_sdf[np.arange(8)].fingerprint() == prepare(f"{write('a.csv', ROWS[:9])} b.npz").fingerprint()
    assert from_sdf.rows["title"][8] == "broken" and from_sdf.rows["note"][8]


def test_prepared_files_train_without_rdkit_or_the_converter(monkeypatch):
    whole = prepare(f"{write('a.csv', ROWS)} whole.npz")
    train = prepare("a.csv a.npz --split scaffold --test_fraction 0.3 --valid_fraction 0.2")
    parts = [train, *(graphs.load(Path(f"a.{part}.npz")) for part in ("valid", "test"))]
    assert sum(map(len, parts)) == len(whole) and sum(len(set(p.scaffolds)) for p in parts) == len(set(whole.scaffolds))
    run(f"--train_data a.csv {SMALL} --stop_after_steps 1", 75)
    monkeypatch.setitem(sys.modules, "prepare_graphs", None)
    run(f"--train_data a.csv {SMALL}")  # from its cache
    assert run(f"--train_data a.npz --valid_data a.valid.npz --test_data a.test.npz {SMALL} --restart")["test"]


@pytest.mark.parametrize("split", graphs.SPLITS)
def test_copies_of_a_molecule_stay_on_one_side(split):
    copies = [f"{Chem.MolToRandomSmilesVect(Chem.MolFromSmiles(s), 1, randomSeed=1)[0]},1" for s in SMILES]
    found = prepare(f"{write('a.csv', ['smiles,y', *(f'{s},0' for s in SMILES), *copies])} a.npz")
    first, second = graphs.held_out(found, split, 0.3, 0).reshape(2, -1)
    assert 0.05 < first.mean() < 0.45 and (first == second).all()


@pytest.mark.parametrize("inputs", ["nodes", "features"])
def test_json_lines_are_matched_to_the_training_data_by_name(inputs):
    def line(n, kinds):
        own = list(kinds) if inputs == "nodes" else [[float(kind == "x"), 1.5] for kind in kinds]
        return json.dumps(
            {"id": n, inputs: own, "edges": [[0, 1, "ab"[n % 2]], [1, 2]], "y": kinds.count("x") + n / 99}
        )

    lines = [line(n, ["xyy", "yxx", "yyy"][n % 3]) for n in range(30)]
    run(f"--train_data {write('a.jsonl', lines)} {SMALL} --predict a.jsonl")
    expected = column()
    prepare(f"{write('b.jsonl', lines[::-1])} b.npz")
    run("--predict b.npz")
    assert column()[::-1] == pytest.approx(expected, abs=1e-5) and table()[0]["id"] == "29"


@pytest.mark.parametrize(
    "name, lines, message",
    [
        ("a.jsonl", ['{"nodes": [1], "y": 1}', '{"nodes": [1], "edges": [[0, 1]], "y": 1}'], "line 2"),
        ("a.csv", [*ROWS, "x,CC,>5"], "line 152, column 3"),
        ("a.csv", ["smiles,y", *(f"C,{(n % 4 and n) or '>9'}" for n in range(40))], "line 2, column 2"),
        ("a.jsonl", ['{"nodes": [1, 1], "edge_index": [[0], [1]], "y": 1}'], "edges must be"),
        ("a.csv", ["a,b", "hello,1", "world,2"], "--smiles_column"),
        ("a.csv", ["smiles", "CC", "CCC"], "no graph with a label"),
        ("a.npz", ["not a zip"], "cannot read a.npz"),
    ],
)
def test_bad_input_is_named(name, lines, message, capsys):
    run(f"--train_data {write(name, lines)}", 2)
    assert message in capsys.readouterr().err


def test_a_tu_folder():
    for part, lines in {"A": ["1, 2", "2, 1", "4, 5"], "graph_indicator": "11222", "graph_labels": "37"}.items():
        write(f"tu/X_{part}.txt", lines)
    found = prepare("tu a.npz")
    assert (found.num_nodes.tolist(), found.edges.tolist()) == ([2, 3], [[0, 1, 0], [1, 2, 0]])
    assert found.header["classes"] == [["3", "7"]] and found.labels.tolist() == [[0], [1]]


def test_mutag_is_classified(real_data):
    assert run(f"--train_data {real_data}/MUTAG --valid_fraction 0.3 --max_epoch 30")["valid"]["auc"] > 0.8
    assert load()["encoders"]["classes"] == [["-1", "1"]]


def test_the_wide_esol_table_gives_the_narrow_ones_molecules(real_data):
    target = "measured log solubility in mols per litre"
    assert prepare_graphs.main([f"{real_data}/esol/delaney-processed.csv", "a.npz", "--target", target]) == 0
    wide, narrow = graphs.load(Path("a.npz")), prepare(f"{real_data}/esol/esol.csv b.npz")
    assert sorted(wide.keys) == sorted(narrow.keys) and len(wide) == 1128


@pytest.mark.parametrize("model", ["GCN", "LanczosNet"])
def test_graphs_whose_operators_cannot_fit_are_refused_at_once(model, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "4000")
    edges = [[j, j + 1, j % graphs.MAX_EDGE_KINDS] for j in range(graphs.MAX_NODES - 1)]
    lines = [json.dumps({"nodes": ["a"] * graphs.MAX_NODES, "edges": edges, "y": y}) for y in (1, 2, 3)]
    run(f"--train_data {write('a.jsonl', lines)} --model {model}", 2)
    assert "Leave out the largest graphs" in capsys.readouterr().err
