"""What people do with the autoencoder, and the data that they bring."""

import copy
import csv
import json
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train_autoencoder as trainer
from benchmarks.splits import write_movielens
from common import ratings
from common.hardware import CPU
from common.kernels.dropout import dropout
from common.ratings.matrix import Ratings
from tests.helpers import write
from tests.trainers import rating_rows
from train_autoencoder import Autoencoder

ROWS = rating_rows(0)
pytestmark = pytest.mark.usefixtures("in_empty_folder")


def run(flags, status=0):
    assert trainer.main(["--output_dir", "out", *flags.split()]) == status


def train(lines, flags=""):
    run(f"--train_data {write('train.csv', lines)} --hidden_layers 32 --num_epochs 10 {flags}")
    return json.loads(Path("out/summary.json").read_text())


def apply(flags):
    run(f"{flags} --predictions_path p.csv")
    return list(csv.DictReader(Path("p.csv").read_text().splitlines()))


def load(lines, flags=""):
    return ratings.load(parsed(f"--train_data {write('train.csv', lines)} {flags}"))


def parsed(flags):
    return trainer.build_parser().resolve(flags.split())


def triples(data, part):
    return {(data.users[u], data.items[i], r) for u, i, r in zip(part.rows(), part.columns, part.values, strict=True)}


def two_camps(rated=True):
    """Even users love even items, odd users odd ones. One fan adores the item `rare`."""
    random, lines = np.random.default_rng(0), ["user,item,rating" if rated else "user,item"]
    for user, item in np.argwhere(random.random((120, 60)) < 0.4):
        if rated or (user - item) % 2 == 0:
            lines.append(f"{user},{item}" + f",{1 if (user - item) % 2 else 4}" * rated)
    return [*lines, *(f"{user},rare" + ",5" * rated for user in (0, 2))]


# Data


@pytest.mark.parametrize(
    ("lines", "flags", "roles"),
    [
        (["1,2,3.5,964982703"], "", (0, 1, 2, 3)),
        (["1,2,964982703", "1,3,964982710"], "", (0, 1, None, 2)),
        (["1,2,2024-01-31 10:00:00"], "", (0, 1, None, 2)),
        (["1,2,20240131,4"], "", (0, 1, 3, 2)),
        (["Timestamp,Movie ID,USER_ID", "3,1,2"], "", (2, 1, None, 0)),
        (["who,what,when_time,points", "a,b,1,2"], "", (0, 1, 3, 2)),
        ([",user,item,title,stars,age", "0,a,b,Up,4,33"], "", (1, 2, 4, None)),
        (["id,user,item,category_id", "1,a,b,4"], "", (1, 2, None, None)),
        (["a,b,c,d", "x,y,1,2"], "--user_column b --item_column 1 --rating_column D", (1, 0, 3, None)),
        (["user,item,rating", "a,b,4"], "--rating_column none", (0, 1, None, None)),
        (["user,item,rating", "a,b,1", "a,c,1"], "", (0, 1, 2, None)),
        (["user,item,sentiment", "a,b,4"], "", (0, 1, 2, None)),
    ],
)
def test_column_roles(lines, flags, roles):
    schema = load(lines, flags).schema
    assert tuple(schema[role] for role in ("user", "item", "rating", "time")) == roles


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["user,item,price,age", "a,b,1,2"], "--rating_column"),
        (["alone", "again"], "--item_column.*--delimiter"),
        (["user,item,rating", "a,b,"], "no row has"),
        (["user,item,rating", "a,b,4", "a,c,1e30"], "line 3"),
        (["user,item,rating", "a,b,five"], "line 2"),
    ],
)
def test_unclear_data_is_refused(lines, message, capsys):
    run(f"--train_data {write('train.csv', lines)}", 2)
    assert re.search(message, capsys.readouterr().err)


def test_repeats_keep_the_last_and_gaps_are_counted(capsys):
    data = load(["user,item,rating", "a,007,4", "a,7,0", "b,7,", ",7,1", "a,007,5", "NA,7,-1"], "--valid_fraction 0")
    assert triples(data, data.train) == {("a", "007", 5), ("a", "7", 0), ("NA", "7", -1)}
    out, err = capsys.readouterr()
    assert "1 rows repeat" in out and "skipped 2 rows" in err


@pytest.mark.parametrize("size", [1, 50, 500_000])
def test_sparse_matrix_equals_a_dense_one(size):
    random = np.random.default_rng(size)
    rows, columns = random.integers(0, 900, (2, size), np.int32)
    values, dense = random.random(size, np.float32) + 1, np.zeros((1000, 900), np.float32)
    dense[rows, columns] = values
    matrix = Ratings.build(rows, columns, values, dense.shape)
    chosen = random.permutation(1000)[:70]
    for ours, expected in [
        (matrix, dense),
        (matrix.transposed(), dense.T),
        (matrix.take(chosen), dense[chosen]),
        *((matrix.where(matrix.values > cut), dense * (dense > cut)) for cut in (1.1, 1.9)),
    ]:
        assert np.array_equal(ours.sparse().to_dense(), expected)
        assert np.array_equal(ours.dense(), expected)
    assert np.array_equal(matrix.column_sums(), (dense > 0).sum(0))


def test_the_random_split_depends_on_the_pair_and_the_split_seed_alone():
    def held(lines, flags=""):
        return triples(data := load(lines, flags), data.valid)

    assert 0.07 < len(held(ROWS)) / len(ROWS) < 0.13
    assert held(ROWS) == held(ROWS[:1] + ROWS[:0:-1] * 2, "--seed 5") != held(ROWS, "--split_seed 1")
    assert held(ROWS[:300]) < held(ROWS)


@pytest.mark.parametrize(("header", "held"), [("user,item,rating,date", "a"), ("user,item,rating,note", "d")])
def test_the_last_split_goes_by_time_else_by_row(header, held):
    days = {"a": "March", "b": "January", "c": "January", "d": "February"}
    dates = {"January": "2024-01-05", "February": "2024-02-01T10:00Z", "March": "2024-03-01 09:00"}
    lines = [f"{user},x,3,{dates[day] if 'date' in header else day}" for user, day in days.items()]
    data = load([header, *lines], "--split last --valid_fraction 0.25")
    assert triples(data, data.valid) == {(held, "x", 3)}


# Model and training


@pytest.mark.parametrize("implicit", [False, True])
@pytest.mark.parametrize("constrained", [False, True])
def test_the_sparse_path_equals_plain_autograd_on_a_split_dense_batch(implicit, constrained):
    torch.manual_seed(0)
    rated = (torch.rand(6, 5000) < 0.01).float() * (torch.arange(6) > 0)[:, None]
    x, (rows, columns) = rated * torch.randint(-2, 3, rated.shape), rated.nonzero().T.int().numpy()
    batch = Ratings.build(rows, columns, x[rows, columns].numpy(), tuple(x.shape))
    fast = Autoencoder(5000, [7, 4], "tanh", constrained=constrained, normalise=True, implicit=implicit, sparse=True)
    if not implicit:
        fast.column_means.normal_(), fast.spread.fill_(2)
    plain = copy.deepcopy(fast).eval()
    expected = torch.cat([plain(*part) for part in zip(x.chunk(2), rated.chunk(2), strict=True)])  # as DataParallel
    expected = (expected.log_softmax(1) if implicit else expected)[rows, columns]
    layouts = []
    fast.register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].layout))
    outputs, _ = ratings.forward(fast, CPU, batch, batch)
    assert layouts == [torch.sparse_csr]
    torch.testing.assert_close(outputs, expected)
    outputs.square().mean().backward(), expected.square().mean().backward()
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("flags", ["--major item", "--major user --constrained", "--rating_column none"])
def test_dense_batches_give_the_same_weights_and_recommendations(flags):
    found = []
    for sparse in ("true", "false"):
        train(ROWS, f"--optimizer momentum --num_epochs 2 --restart --sparse {sparse} {flags}")
        found.append(
            (torch.load("out/checkpoint.pt")["model"], [float(row["prediction"]) for row in apply("--recommend 1")])
        )
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def edit_forward(monkeypatch, edit):
    forward = Autoencoder.forward
    monkeypatch.setattr(Autoencoder, "forward", lambda *inputs: edit(forward(*inputs)))


@pytest.mark.parametrize(
    "edit",
    [lambda y: y - y.mean(-1, keepdim=True), lambda y: 5 * torch.nn.functional.softmax(y, -1), lambda y: y / y.norm()],
    ids=["mean", "softmax", "norm"],
)
def test_an_edit_that_needs_all_outputs_switches_the_sparse_path_off(edit, monkeypatch, capsys):
    edit_forward(monkeypatch, edit)
    scores = train(ROWS, "--num_epochs 1")["valid"]
    assert "--sparse is switched off" in capsys.readouterr().out
    assert train(ROWS, "--num_epochs 1 --sparse false --restart")["valid"] == scores
    assert len(trainer.load("out").recommend("u1", 2)["item"]) == 2


def test_recommendations_from_item_vectors_go_through_forward(monkeypatch):
    train(ROWS, "--major item --num_epochs 1 --blend false")
    edit_forward(monkeypatch, lambda y: y.clamp(2.5, 2.5))
    model = trainer.load("out")
    for user in ("u1", "u2"):  # the second uses the hidden states that the first has left
        assert set(model.recommend(user, 3)["prediction"]) == {2.5}


def test_a_batch_with_nothing_to_predict_leaves_no_old_gradient():
    model, args, data = Autoencoder(30, [8, 4], sparse=True), parsed("--preset upstream"), load(ROWS)
    optimizer = trainer.build_optimizer(model, args)
    trainer.train_step(model, optimizer, data.train, args, CPU)
    assert all(parameter.grad.any() for parameter in model.parameters())
    _, figures = trainer.train_step(model, optimizer, data.train.where(data.train.values > 5), args, CPU)
    assert figures == {"train_loss": 0}
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_noise_is_both_input_and_target_of_refeeding():
    model, x = Autoencoder(30, [8]), torch.rand(4, 30) + 1
    torch.manual_seed(0)
    noisy = dropout(x, 0.5)
    expected = (copy.deepcopy(model).eval()(noisy) - noisy)[noisy != 0].square().mean()
    args = parsed("--preset paper --noise_prob 0.5")
    optimizer = trainer.build_optimizer(model, args)
    torch.manual_seed(0)
    assert trainer.refeed(model, optimizer, x, args, CPU)[1] == pytest.approx(expected.item())


def test_the_rate_halves_for_momentum_only():
    momentum = parsed("--preset upstream --lr 32")
    rates = [trainer.learning_rate(momentum, step, 10) for step in (0, 239, 240, 360, 480, 659, 660, 720, 9999)]
    assert rates == [32, 32, 16, 8, 4, 4, 2, 1, 1]
    assert trainer.learning_rate(parsed("--preset upstream --lr 32 --optimizer adam"), 720, 10) == 32


def test_upstreams_command_line_runs_as_typed_with_fewer_users_than_a_batch():
    lines = [line.replace(",", "\t") + "\tignored" * (n % 3) for n, line in enumerate(ROWS[1:])]
    write("TRAIN/b.txt", lines[:500]), write("TRAIN/notes.csv", ["no,data"]), write("VALID/a.txt", lines[500:])
    command = """--gpu_ids 0 --path_to_train_data TRAIN --path_to_eval_data VALID --hidden_layers 512,512,1024
        --non_linearity_type selu --batch_size 128 --logdir model_save --drop_prob 0.8 --optimizer momentum --lr 0.005
        --weight_decay 0 --aug_step 1 --noise_prob 0 --num_epochs 1 --summary_frequency 1000 --forcecpu"""
    assert trainer.main([*command.split(), "--tensorboard"]) == 0
    assert {"model.epoch_0", "model.last", "model.onnx"} <= {path.name for path in Path("model_save").iterdir()}
    tags = EventAccumulator("model_save/tensorboard").Reload().Tags()["scalars"]
    assert {"Training_RMSE", "Training_RMSE_per_epoch", "Epoch_time", "EVALUATION_RMSE"} < set(tags)
    assert {"Variables/FrobNorm/Encode_W_0", "Gradients/FrobNorm/Decode_b_2"} < set(tags)


def test_refeeding_with_noise_resumes_exactly():
    flags = "--onnx false --preset paper --batch_size 8 --noise_prob 0.2 --lr 0.001"
    train(ROWS, flags)
    expected = torch.load("out/model.last")
    run(f"--train_data train.csv --hidden_layers 32 --num_epochs 10 --restart --stop_after_steps 7 {flags}", 75)
    train(ROWS, flags)
    torch.testing.assert_close(torch.load("out/model.last"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-10, 0), (1000, 9000)])
@pytest.mark.parametrize("major", ["user", "item"])
def test_zero_negative_and_large_ratings_are_learned(low, high, major):
    lines = [line[:-1] + str(low if line.endswith("1") else high) for line in two_camps()[1:]]
    summary = train(lines, f"--major {major} --num_epochs 20")
    assert summary["valid"]["rmse"] < 0.4 * summary["baseline"]["rmse"]


def test_a_rating_of_zero_counts_under_upstream_with_a_warning(capsys):
    write("t.txt", ["a x 0", "b y 2"])
    run("--path_to_train_data t.txt --path_to_eval_data t.txt --hidden_layers 2")
    assert "look unrated" in capsys.readouterr().err
    run("--path_to_eval_data t.txt --save_path out/best.pt")
    assert [line.split("\t")[3] for line in Path("out.txt").read_text().splitlines()] == ["0.0", "2.0"]


def test_noise_leaves_the_biases_in_charge():
    random = np.random.default_rng(0)
    lines = [f"{user},{item},{random.integers(1, 6)}" for user, item in np.argwhere(random.random((150, 80)) < 0.3)]
    summary = train(lines, "--num_epochs 30 --weight_decay 0")
    assert summary["valid"]["rmse"] < 1.04 * summary["baseline"]["rmse"]
    assert torch.load("out/best.pt")["model"]["gain"] < 0.5


@pytest.mark.parametrize("lines", [["a,b,3"], ["a,b"], ["a,b,3", "a,c,3", "d,b,3"]])
def test_the_smallest_data_trains_and_predicts(lines):
    train(lines)
    only_answer = 3 if lines[0].endswith("3") else 1  # the one rating, or the probability of the one item
    assert float(apply("--predict train.csv")[0]["prediction"]) == only_answer
    assert [(row["user"], row["item"]) for row in apply("--recommend 5")] == [("d", "c")] * (len(lines) > 1)


def test_init_from_matches_ids():
    train(ROWS, "--major user")
    old = torch.load("out/best.pt")
    train([ROWS[0], "newcomer,novelty,3", *ROWS[:0:-1]], "--restart --init_from out/best.pt --major user --lr 0")
    new = torch.load("out/best.pt")
    places = [new["encoders"]["items"].index(item) for item in old["encoders"]["items"]]
    assert new["model"]["encode_w.0"][:, places].equal(old["model"]["encode_w.0"])
    assert new["model"]["decode_w.0"][places].equal(old["model"]["decode_w.0"]) and len(places) == 30
    run("--train_data train.csv --restart --init_from out/best.pt --hidden_layers 9", 2)


def test_a_model_too_large_is_refused_at_once(capsys):
    run("--hidden_layers 1000000,1000000", 2)
    assert "GB" in capsys.readouterr().err


def test_nooutput_and_benchmark_write_nothing(capsys):
    run("--nooutput --num_epochs 1")
    run("--benchmark 1 --hidden_layers 4 --batch_size 2")
    assert "seconds_per_step=" in capsys.readouterr().out and not list(Path().iterdir())


# Prediction


@pytest.mark.parametrize("flags", ["--preset upstream", "--major item", "--major user"])
def test_unseen_ids_get_the_stated_fallback(flags, capsys):
    write("test.csv", ["user,item,rating", "stranger,rare,5", "stranger,novelty,1", "1,novelty,2", "0,1,1"])
    scores = train(two_camps(), f"--test_data test.csv {flags}")["test"]
    assert scores["unseen"] == 3 and scores["rmse"] != scores["rmse_seen"]
    rows = apply("--predict test.csv")
    mean, values = np.mean([float(line[-1]) for line in two_camps()[1:]]), [float(row["prediction"]) for row in rows]
    assert [bool(row["note"]) for row in rows] == [True, True, True, False]
    assert "3 with an unseen id" in capsys.readouterr().out
    assert values[1] == pytest.approx(mean)
    assert values[0] == 5 if "upstream" in flags else mean < values[0] < 5


def test_predictions_keep_every_row_in_order_however_the_file_is_laid_out():
    train(["userId,movieId,rating,timestamp", *(f"{line},1600000000" for line in ROWS[1:]), "=cmd,i1,3,1600000000"])
    pairs = [("u3", "i2"), ("", "i1"), ("=cmd", "i1"), ("u1", "i9"), ("u3", "i2")]
    expected = apply(f"--predict {write('a.csv', [f'{u},{i}' for u, i in pairs])}")
    assert [(row["userId"], row["movieId"]) for row in expected] == [(u.replace("=", "'="), i) for u, i in pairs]
    assert expected[0] == expected[4] and (expected[1]["prediction"], expected[1]["note"]) == ("", "empty id")
    for lines in (["x;ITEM;User", *(f"0;{i};{u}" for u, i in pairs)], [f"{u}\t{i}\t1700000000" for u, i in pairs]):
        assert apply(f"--predict {write('a.csv', lines)}") == expected


@pytest.mark.parametrize(("rated", "flags"), [(True, "--major user"), (True, "--major item"), (False, "")])
def test_recommendations(rated, flags):
    lines = two_camps(rated)
    summary = train(lines, f"--num_epochs 20 --min_ratings 5 {flags}")
    assert all(summary["valid"][name] > 1.3 * summary["baseline"][name] for name in ("recall", "ndcg"))
    rows = apply("--recommend 5")
    assert set(Counter(row["user"] for row in rows).values()) == {5} and len(rows) == 600
    assert not {(row["user"], row["item"]) for row in rows} & {tuple(line.split(",")[:2]) for line in lines}
    assert "rare" not in {row["item"] for row in rows}
    assert np.mean([(int(row["user"]) - int(row["item"])) % 2 == 0 for row in rows]) > 0.95

    brought = [
        f"{user},{item},4" for user, items in (("odd", (1, 3, 5, 7, 999)), ("even", (0, 2, 4, 6))) for item in items
    ]
    brought += ["odd,0,1", "odd,2,1", "even,1,1", "even,3,1"] * rated
    rows = apply(f"--recommend 100 --predict {write('new.csv', ['user,item,rating', *brought])}")
    for user, camp in (("odd", 1), ("even", 0)):
        items = [row["item"] for row in rows if row["user"] == user]
        assert {int(item) % 2 for item in items[:5]} == {camp} and items[-1] == "rare"
        assert len(items) == (55 if rated else 57) and not {f"{user},{item},4" for item in items} & set(brought)
    rows = apply(f"--recommend 2 --predict {write('ids.csv', ['user', '7', 'stranger'])}")
    assert [(row["user"], row["rank"]) for row in rows] == [
        ("7", "1"),
        ("7", "2"),
        ("stranger", "1"),
        ("stranger", "2"),
    ]


def test_recall_and_ndcg_are_those_of_the_recommendations():
    header, *lines = two_camps()
    test = lines[::7]
    summary = train([header, *(line for line in lines if line not in test)], f"--test_data {write('t.csv', test)}")
    rows, recalls, ndcgs = apply("--recommend 10"), [], []
    for user in range(120):
        if liked := {line.split(",")[1] for line in test if line.startswith(f"{user},") and line[-1] != "1"}:
            ranks = [int(row["rank"]) for row in rows if row["user"] == str(user) and row["item"] in liked]
            recalls.append(len(ranks) / len(liked))
            ndcgs.append(sum(1 / np.log2(np.add(ranks, 1))) / sum(1 / np.log2(np.arange(min(len(liked), 10)) + 2)))
    assert (summary["test"]["recall"], summary["test"]["ndcg"]) == pytest.approx((np.mean(recalls), np.mean(ndcgs)))


def test_a_file_without_names_cannot_pass_times_for_ratings(capsys):
    train(ROWS[1:])
    apply(f"--predict {write('a.csv', ['u1,i1,1700000000'])}")
    assert "rmse" not in capsys.readouterr().out.partition("next:")[2]


def test_ratings_under_another_name_are_asked_for_and_ids_may_hold_spaces(capsys):
    train([line.replace("u1,", "Ada L,") for line in ROWS])
    write("new.csv", ["user,item,mine", "new,i1,5", "new,i2,1"])
    cold = apply("--recommend 3 --predict new.csv")
    assert "--rating_column" in capsys.readouterr().err
    assert apply("--recommend 3 --predict new.csv --rating_column mine") != cold
    assert apply(f"--recommend 1 --predict {write('ids.txt', ['Ada L'])}")[0]["user"] == "Ada L"


def test_users_who_were_wholly_held_out_are_still_served():
    train(two_camps()[:-2], "--split last --major item --num_epochs 20")
    odd, even = apply(f"--predict {write('a.csv', ['119,1', '119,2'])}")
    assert float(odd["prediction"]) > 3.3 > 1.7 > float(even["prediction"]) and not odd["note"]


def test_after_training_on_ones_a_zero_is_no_interaction(capsys):
    lines = [f"{line},1" for line in two_camps(rated=False)[1:]]
    train(lines, f"--test_data {write('t.csv', ['0,2,1', '0,1,0'])} --aug_step 1")
    assert "skipped 1 rows" in capsys.readouterr().err
    run("--path_to_eval_data t.csv --save_path out/best.pt")
    assert len(Path("out.txt").read_text().splitlines()) == 1
    run("--checkpoint out/model.last --train_data train.csv --recommend 1", 2)


@pytest.mark.parametrize(
    "layout, flags",
    [
        ("{0},{1},{2}", ""),
        ("{1},{0},{2}", "--split last"),
        ("{0},{1},{2}", "--major user --split last --blend false"),
        ("{0},{1},{3}", "--major user --split last"),
        ("{0},{1}", "--split last"),
        ("{1},{0}", "--split last"),
        ("{1},{0}", "--split last --blend false"),
    ],
)
def test_onnx_answers_as_the_network_does_at_any_batch_size(layout, flags):
    """0 may be a rating, and training lacks the last user and item."""
    cells = [line.split(",") for line in [*ROWS[1:], "late,i1,2", "u1,new,3", "late,i2,5", "u2,new,4", "u3,new,1"]]
    lines = [layout.format(*row, int(row[2]) - 1) for row in cells]
    run(f"--train_data {write('train.csv', lines)} --hidden_layers 8 --num_epochs 3 --onnx {flags}")
    data = load(lines)
    pairs = write("pairs.csv", [f"{user},{item}" for user in data.users for item in data.items])
    expected = np.reshape(
        [float(row["prediction"]) for row in apply(f"--predict {pairs} --blend false")], data.known.shape
    )
    inputs = {"ratings": data.known.dense().numpy(), "rated": data.known.rated().dense().numpy()}
    session = onnxruntime.InferenceSession("out/model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    if torch.load("out/best.pt")["settings"]["major"] == "user":
        assert json.loads(metadata["columns"]) == data.items
    else:
        assert "columns" not in metadata  # they are users
        inputs = {name: array.T for name, array in inputs.items()}
        expected = expected.T
    for size in (1, len(expected)):
        (outputs,) = session.run(None, {own.name: inputs[own.name][:size] for own in session.get_inputs()})
        np.testing.assert_allclose(outputs, expected[:size], rtol=1e-4)


def test_onnx_is_written_only_when_asked_for_and_holds_no_partner_or_user(capsys):
    lines = [row.replace("u", "secret") for row in ROWS[1:]]
    summary = train(lines)
    assert not Path("out/model.onnx").exists()
    train(lines, "--onnx")
    assert f"the network alone. valid: rmse={summary['network']['valid']['rmse']:.5g}" in capsys.readouterr().out
    exported = Path("out/model.onnx").read_bytes()
    assert b"secret" not in exported and b"inverse" not in exported


def test_an_export_that_fails_does_not_fail_the_run(monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("no such operator")

    monkeypatch.setattr(torch.onnx, "export", fail)
    assert train(ROWS, "--onnx")["status"] == "finished"
    assert "there is no out/model.onnx: no such operator" in capsys.readouterr().err


def test_onnx_without_the_extra_is_refused_before_training(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    run("--num_epochs 1 --onnx", 2)
    assert "pip install onnx" in capsys.readouterr().err and not Path("out").exists()


def test_movielens_reaches_its_figure_and_never_trains_on_with_nan(real_data, capsys):
    train_path, test_path = write_movielens(real_data, Path())
    run(f"--train_data {train_path} --test_data {test_path}")
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["test"]["rmse"] < 0.825 and summary["test"]["ndcg"] > 1.3 * summary["baseline"]["ndcg"]
    run(f"--train_data {train_path} --preset paper --hidden_layers 128 --lr 5 --restart", 3)
    assert "lower learning rate" in capsys.readouterr().err


def test_the_sampled_softmax_estimates_the_whole_one():
    x = (np.random.default_rng(0).random((8, 3000)) < 0.005).astype(np.float32)
    batch = ratings.Ratings.build(*x.nonzero(), x[x > 0], x.shape)
    is_hidden = np.arange(len(batch.values)) % 2 == 0
    given, wanted = batch.where(~is_hidden), batch.where(is_hidden)
    torch.manual_seed(0)
    model = trainer.Autoencoder(3000, [16], "none", constrained=True, cosine=3.0, implicit=True, sparse=True)
    whole, _ = ratings.forward(model, CPU, given, wanted)
    assert torch.allclose(ratings.sampled_softmax(model, given, wanted, 3000), whole, atol=1e-5)
    assert torch.allclose(ratings.sampled_softmax(model, given, wanted, 1000), whole, atol=0.1)
