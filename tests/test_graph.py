"""The molecules and graphs that people bring, and what a prediction must not depend on."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rdkit import Chem

import prepare_graphs
import train_graph as trainer
from common.graphs import arrays, batches
from common.graphs.closing import score_target
from common.graphs.data import SPLITS, held_out
from common.hardware import CPU
from common.kernels.edge_mlp import EdgeMLP
from tests.helpers import column, load, runner, table, write
from tests.trainers import molecule_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")
run = runner(trainer)
ROWS = molecule_rows(0)
SMILES = [row.split(",")[1] for row in ROWS[1:]]
NETWORKS = [network.__name__ for network in trainer.NETWORKS]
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
    return arrays.load_npz(Path(flags.split()[1]))


def learner_for(lines, flags=""):
    args = trainer.parse_flags(f"--train_data {write('a.csv', lines)} {SMALL} {flags}".split())
    train = trainer.load_data(args, None)["training"]
    model = trainer.build_model(args, train.encoder)
    train.prepare(**model.needs())
    return SimpleNamespace(args=args, train=train, model=model)


def loss_and_gradients(learner, graphs):
    """Of a step on the first few graphs, at a rate of 0."""
    optimizer = torch.optim.SGD(learner.model.parameters(), lr=0)
    figures = trainer.train_step(learner.model, optimizer, np.arange(graphs), learner.args, CPU, learner.train)
    return [figures["train_loss"], *(parameter.grad for parameter in learner.model.parameters())]


def merges_twins(learner):
    return bool(learner.train.batch(np.arange(len(learner.train)))["counts"].max() > 1)


def numbered(smiles):
    """A table whose label is made from the row's number."""
    return ["smiles,y", *(f"{s},{n / 3}" for n, s in enumerate(smiles))]


def respelt(smiles, seed):
    """The same molecule with its atoms in another order."""
    return Chem.MolToRandomSmilesVect(Chem.MolFromSmiles(smiles), 1, randomSeed=seed)[0]


def predictions_for(smiles, flags=""):
    run(f"--predict {write('new.csv', ['smiles', *smiles])} {flags}")
    return column()


@pytest.mark.parametrize("model", NETWORKS)
def test_a_prediction_depends_on_neither_batch_nor_reload_nor_atom_order(model, capsys):
    flags = f"{SMALL} --model {model} --agg_func LSTM --dropout 0.1 --blend false"
    summary = run(f"--train_data {write('a.csv', ROWS)} --test_data a.csv {flags}")
    run("--predict a.csv")
    assert capsys.readouterr().out.splitlines()[-2].startswith(f"mae={summary['test']['mae']:.5g} ")

    smiles = AWKWARD + SMILES[:6]
    together = predictions_for(smiles)
    assert len(set(np.round(together, 4))) > 5
    one_by_one = predictions_for(smiles[::-1], "--test.batch_size 1")
    assert one_by_one[::-1] == pytest.approx(together, abs=1e-5)
    if model not in ("AdaLanczosNet", "GraphSAGE", "GPNN"):
        shuffled = [respelt(s, seed=3) for s in smiles]
        assert shuffled != smiles
        assert predictions_for(shuffled) == pytest.approx(together, abs=1e-5)


@pytest.mark.parametrize("model", NETWORKS)
def test_a_batch_split_as_by_data_parallel_gives_the_same(model):
    learner = learner_for(ROWS[:20], f"--model {model}")
    network = learner.model.eval()
    batch = learner.train.batch(np.arange(7))
    outputs = []
    for rows in torch.arange(7).chunk(3):
        outputs.append(network({name: tensor[rows] for name, tensor in batch.items()}))
    torch.testing.assert_close(torch.cat(outputs), network(batch))


def test_a_batch_computed_in_pieces_has_the_same_gradient(monkeypatch):
    learner = learner_for(ROWS)
    assert len(list(learner.train.pieces(np.arange(20)))) == 1
    whole = loss_and_gradients(learner, 20)
    monkeypatch.setattr(batches, "MAX_CELLS", 200)
    assert len(list(learner.train.pieces(np.arange(20)))) > 5
    torch.testing.assert_close(loss_and_gradients(learner, 20), whole)


def test_the_edge_mlp_equals_the_plain_form():
    torch.manual_seed(0)
    mlp = EdgeMLP(d=4, hidden=5)
    h = torch.randn(2, 6, 4, requires_grad=True)
    weights = torch.rand(2, 6, 6) * (torch.rand(2, 6, 6) < 0.4)
    senders = h[:, None].expand(2, 6, 6, 4)
    pairs = torch.cat([senders, senders.transpose(1, 2)], 3)
    plain = (weights[..., None] * torch.nn.Sequential(*mlp)(pairs)).sum(2)
    quick = mlp(h, weights)
    torch.testing.assert_close(quick, plain)
    inputs = [h, *mlp.parameters()]
    gradients = [torch.autograd.grad(y.square().sum(), inputs) for y in (quick, plain)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "flags",
    [
        "--preset paper",
        "--preset paper --num_eig_vec 7",
        "--short_diffusion_dist 0,2",
        "--model ChebyNet",
        "--model GCN",
    ],
)
def test_merging_twins_changes_nothing(flags, monkeypatch):
    monkeypatch.setattr(trainer, "MERGE_TWINS", [*trainer.MERGE_TWINS, trainer.ChebyNet])
    lines = numbered(AWKWARD + SMILES[:15])
    flags += " --features elements --valid_fraction 0"
    merged = learner_for(lines, flags)
    apart = learner_for(lines, f"{flags} --merge_twins false")
    apart.model = merged.model
    assert merges_twins(merged) and not merges_twins(apart)
    assert merged.train.sizes[:2].tolist() == [2, 2]  # methane's hydrogens merge, and two ions do not
    assert merged.train.sizes.tolist() == apart.train.sizes.tolist()  # so the batches are the same
    torch.testing.assert_close(loss_and_gradients(apart, 20), loss_and_gradients(merged, 20))


@pytest.mark.parametrize("flags", ["--dropout 0.1", "--features rich", "--model GCNFP", "--model AdaLanczosNet"])
def test_twins_stay_apart_where_they_are_not_known_to_be_equal(flags):
    assert not merges_twins(learner_for(ROWS[:20], f"--preset paper --spectral_filter_width 4 {flags}"))


def test_a_run_remembers_that_twins_stay_apart_and_a_resume_may_change_that(monkeypatch):
    flags = f"--train_data {write('a.csv', ROWS[:30])} {SMALL} --features elements"
    run(f"{flags} --stop_after_steps 1", 75)
    run(f"{flags} --merge_twins false")
    forward = trainer.GraphNet.forward
    counts = []

    def noting_counts(model, batch):
        counts.append(batch["counts"].max())
        return forward(model, batch)

    monkeypatch.setattr(trainer.GraphNet, "forward", noting_counts)
    trainer.load("out").predict(["CC"])
    run("--predict a.csv")
    assert max(counts) == 1


def test_an_added_norm_layer_keeps_its_scale(monkeypatch):
    class Mine(trainer.GCN):
        def build(self, inputs):
            self.extra = torch.nn.LayerNorm(inputs)
            return super().build(inputs)

    monkeypatch.setitem(trainer.MODELS, "Mine", Mine)
    assert learner_for(ROWS[:20], "--model Mine").model.extra.weight.eq(1).all()


def test_a_subclass_gets_its_parents_inputs_but_no_twins(monkeypatch):
    class Mine(trainer.LanczosNet):
        pass

    monkeypatch.setitem(trainer.MODELS, "Mine", Mine)
    learner = learner_for(ROWS[:20], "--model Mine --preset paper")
    assert type(learner.model) is Mine
    assert "eigenvectors" in learner.train.batch(np.arange(2))
    assert not merges_twins(learner)


def test_bad_rows_are_counted_in_training_and_stay_in_predictions(capsys):
    rows = [*ROWS[:50], "bad,C1CC(,1", "none,,1", "blank,CCO,", "ion,[Na+],2", *ROWS[50:]]
    run(f"--train_data {write('a.csv', rows)} {SMALL}")
    err = capsys.readouterr().err
    assert "2 of 154 graphs skipped, first number 50 (bad, C1CC(" in err
    assert "skipped 1 graphs without a label" in err
    run(f"--predict {write('new.csv', ['SMILES,id', 'CCO,a', 'C1CC(,b', 'C[Si](C)C,c', 'CC(=O)[O-].[Na+],d'])}")
    found = [(row["id"], bool(row["prediction"]), row["note"]) for row in table()]
    unseen = "has a kind of atom or node unseen in training"
    assert found == [("a", True, ""), ("b", False, "not a valid molecule"), ("c", True, unseen), ("d", True, "")]
    run(f"--predict {write('new.csv', ['smiles', 'C1CC('])}")
    assert not table()[0]["prediction"]


def test_several_targets_with_gaps_and_repeated_names_keep_their_units(capsys):
    rows = []
    for n, smiles in enumerate(SMILES):
        with_gaps = "" if n % 3 else -len(smiles) / 1000
        rows.append(f"{smiles},{1e6 + 1000 * len(smiles)},{with_gaps},x{n}")
    run(f"--train_data {write('a.csv', ['mol,y,y,remark', *rows])}", 2)
    assert "--target all, or some of: y, y_2" in capsys.readouterr().err
    summary = run("--train_data a.csv --target all --hidden_dim 16 --max_epoch 15")
    assert summary["valid"]["mae"] < summary["baseline"]["mae"] / 2
    run("--predict a.csv")
    length = np.mean([len(smiles) for smiles in SMILES])
    assert np.mean(column("prediction_y")) == pytest.approx(1e6 + 1000 * length, abs=1000)
    assert np.mean(column("prediction_y_2")) == pytest.approx(-length / 1000, abs=0.001)
    assert [row["target"] for row in table("out/targets.csv")] == ["y", "y_2"]


def one_of_two(smiles):
    return "yes" if "N" in smiles else "no"


def one_of_three(smiles):
    if "N" in smiles:
        return "amine"
    return "oxy" if "O" in smiles else "plain"


def two_assays(smiles):
    with_gaps = int("O" in smiles) if len(smiles) % 3 else ""
    return f"{'N' in smiles:d},{with_gaps}"


@pytest.mark.parametrize(
    "header, label, names, answer",
    [
        ("active", one_of_two, "prediction p_no p_yes", "yes"),
        ("kind", one_of_three, "prediction p_amine p_oxy p_plain", "amine"),
        ("n,o", two_assays, "prediction_n p_n_0 p_n_1 prediction_o p_o_0 p_o_1", "1"),
    ],
)
def test_classification(header, label, names, answer):
    lines = [f"smiles,{header}", *(f"{s},{label(s)}" for s in SMILES)]
    scores = run(f"--train_data {write('a.csv', lines)} --target all --hidden_dim 16 --max_epoch 25 --lr 0.01")["valid"]
    assert scores["accuracy"] > 0.9
    if label is one_of_three:
        assert "auc" not in scores
    else:
        assert scores["auc"] > 0.95
    run(f"--predict {write('new.csv', ['smiles', 'CCN'])}")
    [row] = table()
    assert list(row) == ["smiles", *names.split(), "note", "similarity"]
    assert row[names.split()[0]] == answer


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
    [row] = table()
    prediction = float(row.pop("prediction"))
    assert float(row.pop("std")) > 0
    assert row == first | {"note": "", "similarity": "0.2"}
    assert predictions_for(["CCO"]) == [prediction]


def test_an_assay_without_a_hit_is_still_classified():
    lines = ["smiles,a,b", *(f"{s},{'N' in s:d},0" for s in SMILES)]
    scores = run(f"--train_data {write('a.csv', lines)} --target all {SMALL}")["valid"]
    assert load()["encoders"]["classes"] == [["0", "1"], ["0", "1"]]
    assert [row["auc"] for row in table("out/targets.csv")] == [str(scores["auc"]), ""]


def test_auc_counts_ties_as_half():
    chances = np.array([0.1, 0.4, 0.4, 0.8])
    probabilities = np.stack([1 - chances, chances], 1)
    assert score_target(probabilities, np.array([0, 0, 1, 1]))["auc"] == 3.5 / 4


def test_upstreams_features():
    found = prepare(f"{write('a.smi', ['C=CC=O 1', 'c1ccccc1[Te]C 2'])} a.npz --features elements")
    symbols = [arrays.ELEMENTS[kind] for kind in found.nodes]
    assert found.nodes[:8].tolist() == [0, 0, 0, 2, 29, 29, 29, 29]
    assert symbols[8:] == ["C"] * 6 + ["other", "C"] + ["H"] * 8
    assert found.features.shape == (24, 0)
    assert np.bincount(found[[0]].edges[:, 2]).tolist() == [5, 2, 0, 0, 3]
    assert np.bincount(found[[1]].edges[:, 2])[[3, 5]].tolist() == [6, 6]


def test_an_sdf_gives_what_the_table_gives():
    records = []
    for row in ROWS[1:9]:
        _, smiles, y = row.split(",")
        records.append(f"{Chem.MolToMolBlock(Chem.MolFromSmiles(smiles))}> <y>\n{y}\n\n$$$$")
    from_sdf = prepare(f"{write('a.sdf', [*records, 'broken', '', '', '> <y>', '1', '', '$$$$'])} a.npz")
    assert from_sdf[np.arange(8)].fingerprint() == prepare(f"{write('a.csv', ROWS[:9])} b.npz").fingerprint()
    assert from_sdf.rows["title"][8] == "broken"
    assert from_sdf.rows["note"][8] == "not a valid molecule"


def test_prepared_and_cached_files_train_without_rdkit(monkeypatch):
    whole = prepare(f"{write('a.csv', ROWS)} whole.npz")
    train = prepare("a.csv a.npz --split scaffold --test_fraction 0.3 --valid_fraction 0.2")
    parts = [train, *(arrays.load_npz(Path(f"a.{part}.npz")) for part in ("valid", "test"))]
    assert sum(map(len, parts)) == len(whole)
    assert sum(len(set(part.scaffolds)) for part in parts) == len(set(whole.scaffolds))
    run(f"--train_data a.csv {SMALL} --stop_after_steps 1", 75)
    monkeypatch.setitem(sys.modules, "rdkit.Chem.AllChem", None)
    run(f"--train_data a.csv {SMALL}")  # from its cache
    run(f"--train_data a.npz --valid_data a.valid.npz --test_data a.test.npz {SMALL} --restart")
    assert column("labels", "out/targets.csv") == [len(parts[2])]
    run("--predict a.csv", 2)  # which does need RDKit


@pytest.mark.parametrize("split", SPLITS)
def test_copies_of_a_molecule_stay_on_one_side(split):
    copies = [respelt(smiles, seed=1) for smiles in SMILES]
    found = prepare(f"{write('a.csv', numbered(SMILES + copies))} a.npz")
    first, second = held_out(found, split, 0.3, 0).reshape(2, -1)
    assert first.mean() == pytest.approx(0.3, abs=0.1)
    assert (first == second).all()


@pytest.mark.parametrize("inputs", ["nodes", "features"])
def test_json_lines_are_matched_to_the_training_data_by_name(inputs):
    def line(n, kinds):
        nodes = list(kinds)
        if inputs == "features":
            nodes = [[float(kind == "x"), 1.5] for kind in kinds]
        edges = [[0, 1, "ab"[n % 2]], [1, 2]]
        return json.dumps({"id": n, inputs: nodes, "edges": edges, "y": kinds.count("x") + n / 99})

    lines = [line(n, ["xyy", "yxx", "yyy"][n % 3]) for n in range(30)]
    run(f"--train_data {write('a.jsonl', lines)} {SMALL} --predict a.jsonl")
    expected = column()
    prepare(f"{write('b.jsonl', lines[::-1])} b.npz")
    run("--predict b.npz")
    assert column()[::-1] == pytest.approx(expected, abs=1e-5)
    assert table()[0]["id"] == "29"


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
    write("tu/X_A.txt", ["1, 2", "2, 1", "4, 5"])
    write("tu/X_graph_indicator.txt", [1, 1, 2, 2, 2])
    write("tu/X_graph_labels.txt", [3, 7])
    found = prepare("tu a.npz")
    assert found.num_nodes.tolist() == [2, 3]
    assert found.edges.tolist() == [[0, 1, 0], [1, 2, 0]]
    assert found.header["classes"] == [["3", "7"]]
    assert found.labels.tolist() == [[0], [1]]


def test_mutag_is_classified(real_data):
    assert run(f"--train_data {real_data}/MUTAG --valid_fraction 0.3 --max_epoch 30")["valid"]["auc"] > 0.8
    assert load()["encoders"]["classes"] == [["-1", "1"]]


def test_the_wide_esol_table_gives_the_narrow_ones_molecules(real_data):
    target = "measured log solubility in mols per litre"
    assert prepare_graphs.main([f"{real_data}/esol/delaney-processed.csv", "a.npz", "--target", target]) == 0
    wide = arrays.load_npz(Path("a.npz"))
    narrow = prepare(f"{real_data}/esol/esol.csv b.npz")
    assert sorted(wide.keys) == sorted(narrow.keys)
    assert len(wide) == 1128


@pytest.mark.parametrize("model", ["GCN", "LanczosNet"])
def test_graphs_whose_operators_cannot_fit_are_refused_at_once(model, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "4000")
    edges = [[j, j + 1, j % arrays.MAX_EDGE_KINDS] for j in range(arrays.MAX_NODES - 1)]
    lines = [json.dumps({"nodes": ["a"] * arrays.MAX_NODES, "edges": edges, "y": y}) for y in (1, 2, 3)]
    run(f"--train_data {write('a.jsonl', lines)} --model {model}", 2)
    assert "Leave out the largest graphs" in capsys.readouterr().err
