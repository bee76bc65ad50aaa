"""The shallow partners of the trainers, and their blends with the networks."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import train_ads_mlp
import train_autoencoder
import train_autofis
import train_graph
import train_textnas
from common.clicks import partner
from common.closing import SHARES, choose_share
from common.ratings.matrix import Ratings
from common.ratings.partner import Ease
from common.scores import auc
from tests.helpers import column, load, quick, runner, said, table, write
from tests.trainers import click_rows, molecule_rows, rating_rows, sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")

ratings = quick(train_autoencoder)
mlp = quick(train_ads_mlp)
autofis = quick(train_autofis)
texts = quick(train_textnas)
molecules = quick(train_graph)


@pytest.mark.parametrize(("rows", "expected"), [(4, 0.5), (40_000, 1.0)])
def test_the_share_leans_to_a_half_on_few_rows(rows, expected):
    network_errors = np.resize([1, -1], rows)  # the partner has none of its own
    noise = np.resize([3, 3, -3, -3], rows)
    losses = np.array([((1 - share) * network_errors + noise) ** 2 for share in SHARES])
    assert choose_share(losses) == expected


@pytest.mark.parametrize("better", [0, 1])
def test_over_seeds_the_blend_does_not_lose_to_a_part_that_is_clearly_better(better):
    excess = []
    for seed in range(50):
        noise, flaw = np.random.default_rng(seed).normal(size=(2, 300))
        share = choose_share(np.array([(noise + (own - better) * flaw) ** 2 for own in SHARES]), usual=0.9)
        excess.append((share - better) ** 2)  # the expected loss beyond the better part's, which is 1
    assert np.mean(excess) < 0.002


@pytest.mark.parametrize("shape", [(20, 30), (30, 20)])
def test_ease_has_the_papers_solution_by_either_side(shape):
    rows, columns = np.nonzero(np.random.default_rng(0).random(shape) < 0.3)
    known = Ratings.build(rows, columns, np.ones(len(rows), np.float32), shape)
    ease = Ease(known, implicit=True, exponent=0.25)
    ease.solve(10)
    x = ease.x.sparse().to_dense().double()
    inverse = torch.linalg.inv(x.T @ x + ease.stored["penalty"] * torch.eye(shape[1]))
    weights = (-inverse / inverse.diagonal()).fill_diagonal_(0)
    torch.testing.assert_close(ease._reconstruct(ease.x).double(), x @ weights, atol=2e-3, rtol=0)  # it is in float16


def crossed_rows(seed, count=3000):
    """The label depends on a and b together, and on neither alone."""
    random = np.random.default_rng(seed)
    cells = random.integers(0, 4, (count, 4))
    labels = ((cells[:, 0] + cells[:, 1]) % 2 == 0) ^ (random.random(count) < 0.1)
    return ["label,a,b,c,d", *(f"{y:d},a{a},b{b},c{c},d{d}" for y, (a, b, c, d) in zip(labels, cells, strict=True))]


@pytest.mark.parametrize("run", [mlp, autofis])
def test_the_click_partner_finds_a_cross_and_is_part_of_the_stored_model(run, capsys):
    summary = run(f"--train_data {write('a.csv', crossed_rows(0))} --test_data {write('b.csv', crossed_rows(1))}")
    assert summary["partner"]["test"]["auc"] > 0.88
    assert "the network alone" in said(capsys)
    run("--predict b.csv")
    labels = np.array(column("label", "b.csv"))
    assert auc(np.array(column()), labels, 1 - labels) == pytest.approx(summary["test"]["auc"], abs=1e-4)
    fields = table("out/fields.csv")
    assert {row["field"] for row in fields[:2]} == {"a", "b"}
    assert float(fields[2]["share"]) < 0.02


def slanted_rows(seed, count=4000):
    """The label depends on the difference of two numbers, which crossed buckets follow only roughly."""
    random = np.random.default_rng(seed)
    x, y = random.uniform(-1, 1, (2, count))
    labels = random.logistic(size=count) < 5 - 10 * abs(x - y)
    return ["label,x,y,site", *(f"{labels[n]:d},{x[n]:.3f},{y[n]:.3f},s{n % 5}" for n in range(count))]


@pytest.mark.parametrize("script", [train_ads_mlp, train_autofis])
def test_a_stacked_network_beats_its_partner_and_is_served_even_if_unfinished(script):
    run = runner(script)
    data = f"--train_data {write('a.csv', slanted_rows(0))} --test_data {write('b.csv', slanted_rows(1))} --stack"
    summary = run(data)
    assert summary["partner_share"] <= 0.2
    assert summary["test"]["logloss"] < summary["partner"]["test"]["logloss"] - 0.02

    labels = np.array(column("label", "b.csv"))
    run("--predict b.csv --blend false")
    assert auc(np.array(column()), labels, 1 - labels) == pytest.approx(summary["network"]["test"]["auc"], abs=1e-4)
    run(f"{data} --restart --stop_after_steps {summary['steps'] - 1}", 75)
    run("--predict b.csv")
    assert auc(np.array(column()), labels, 1 - labels) > summary["partner"]["test"]["auc"]


def low_rank_rows(seed, count=8000):
    """The label depends on the product of two fields' hidden vectors. Most combinations are too rare for a cross."""
    vectors = np.random.default_rng(0).normal(size=(2, 300, 4))
    random = np.random.default_rng(seed)
    a, b, c = (300 ** random.random((3, count))).astype(int)
    labels = random.logistic(size=count) < (vectors[0, a] * vectors[1, b]).sum(1) - 1.5
    return ["label,a,b,c", *(f"{labels[n]:d},a{a[n]},b{b[n]},c{c[n]}" for n in range(count))]


def test_a_stacked_autofis_learns_the_pairs_that_its_partner_cannot():
    data = f"--train_data {write('a.csv', low_rank_rows(1))} --test_data {write('b.csv', low_rank_rows(2))} --stack"
    summary = runner(train_autofis)(data)
    assert summary["test"]["auc"] > summary["partner"]["test"]["auc"] + 0.07  # without the pairs, it gains 0.03

    runner(train_autofis)(f"{data} --restart --stop_after_steps {summary['steps'] - 10}", 75)
    assert runner(train_autofis)(data)["test"] == summary["test"]


def test_hints_do_not_give_away_a_training_rows_own_label():
    labels = np.random.default_rng(0).integers(0, 2, 3000)
    rows = ["label,user", *(f"{label},u{n // 2}" for n, label in enumerate(labels))]
    mlp(f"--train_data {write('a.csv', rows)} --categorical user --stack")
    assert float(table("out/metrics.csv")[-1]["train_auc"]) < 0.6


@pytest.mark.parametrize("run", [mlp, autofis])
@pytest.mark.parametrize("stack", [True, False])
def test_a_warm_start_keeps_its_kind_of_network_though_the_crosses_change(run, stack):
    run(f"--train_data {write('a.csv', crossed_rows(0, 60))} --stack {stack}")
    groups = load()["partner"]["groups"]
    summary = run(f"--train_data {write('a.csv', crossed_rows(1))} --restart --init_from out/best.pt")
    assert load()["settings"]["stack"] is stack and load()["partner"]["groups"] != groups
    assert summary["valid"]["auc"] > 0.8


def test_a_cache_that_is_left_in_the_folder_decides_no_setting():
    data = f"--train_data {write('a.csv', click_rows(0))}"
    mlp(f"{data} --stack")
    for path in Path("out").glob("*.*"):
        path.unlink()
    mlp(f"{data} --blend false --stop_after_steps 1", 75)
    assert "partner" not in mlp(data) and "fields.weight" in load()["model"]


def test_autofis_keeps_the_pair_that_matters_under_any_seed():
    for seed in range(2):
        runner(train_autofis)(f"--train_data {write('a.csv', crossed_rows(0))} --epochs 3 --seed {seed} --restart")
        best = table("out/pairs.csv")[0]
        assert (best["field_1"], best["field_2"], best["kept"]) == ("a", "b", "1")


@pytest.mark.parametrize(("run", "rows"), [(mlp, click_rows), (ratings, rating_rows)], ids=["clicks", "ratings"])
def test_without_the_blend_the_network_stands_alone(run, rows):
    data = f"--train_data {write('a.csv', rows(0))} --test_data {write('b.csv', rows(1))}"
    network = run(data)["network"]["test"]
    metric = "auc" if run is mlp else "rmse"
    assert run(f"{data} --blend false --restart")["test"][metric] == network[metric]
    assert "partner" not in load()


def test_of_a_large_log_the_partner_learns_a_sample(monkeypatch, capsys):
    monkeypatch.setattr(partner, "MAX_CELLS", 100_000)
    summary = mlp(f"--train_data {write('a.csv', crossed_rows(0))} --test_data {write('b.csv', crossed_rows(1))}")
    assert re.search(r"the partner learns from \d+\.\d% of the rows", said(capsys))
    assert summary["partner"]["test"]["auc"] > 0.8


@pytest.mark.parametrize("run", [mlp, autofis])
def test_a_drift_gets_a_warning_and_the_model_learns_the_latest_rows(run, capsys):
    early = [f"{n % 10 == 0:d},old,s{n % 7}" for n in range(1800)]
    data = f"--train_data {write('a.csv', ['label,ad,site', *early, *(f'1,new,s{n % 7}' for n in range(200))])}"
    asked = f"--predict {write('new.csv', ['ad,site', 'new,s1'])} --blend false"
    run(f"{data} {asked}")
    assert "the click rate drifts, from 10.0% in the earlier rows to 100.0%" in said(capsys)
    assert column()[0] > 0.5
    run(f"{data} {asked} --catch_up 0 --restart")
    assert column()[0] < 0.5


def test_a_common_number_leaves_the_others_their_buckets_and_ids_are_categories():
    random = np.random.default_rng(0)
    days = np.where(random.random(8000) < 0.9, -1, random.integers(1, 400, 8000))
    resources = random.choice(10**5, 3000)[(3000 * random.random(8000) ** 2).astype(int)]
    seconds = random.lognormal(5, 1, 8000).astype(int)
    rows = [f"{n % 2},{days[n]},{resources[n]},{seconds[n]}" for n in range(8000)]
    mlp(f"--train_data {write('a.csv', ['label,days,resource,seconds', *rows])}")
    encoder = load()["encoders"]
    assert (encoder["schema"]["numeric"], encoder["schema"]["categorical"]) == ([1, 3], [2])
    assert encoder["edges"][0] == pytest.approx([-1, 400 / 3, 800 / 3], abs=10)  # the other three buckets are thirds


def plays(name):
    random = np.random.default_rng(0)
    pairs = [row.rpartition(",")[0] for row in rating_rows(0)[1:]]
    return write("a.csv", [f"user,item,{name}", *(f"{pair},{1 + int(random.lognormal(3, 1.5))}" for pair in pairs)])


def test_counts_are_confidence_unless_they_are_called_ratings(capsys):
    assert "ndcg" in ratings(f"--train_data {plays('weight')} --recommend 3")["partner"]["valid"]
    assert "counts as confidence" in said(capsys)
    assert load()["encoders"]["known"][2].mean() == pytest.approx(1)
    assert "rmse" in ratings("--train_data a.csv --counts false --restart")["valid"]
    assert "rmse" in ratings("--train_data a.csv --init_from out/best.pt --restart")["valid"]
    assert "rmse" in ratings(f"--train_data {plays('rating')} --restart")["valid"]


def test_the_stored_blend_predicts_the_summarys_ratings():
    header, *rows = rating_rows(0)
    test = write("b.csv", [header, *rows[:60]])
    summary = ratings(f"--train_data {write('a.csv', [header, *rows[60:]])} --test_data {test}")
    assert summary["partner_share"] > 0
    ratings("--predict b.csv")
    errors = np.array(column()) - column("rating", test)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(summary["test"]["rmse"], abs=1e-5)


def test_a_resumed_run_keeps_the_flags_that_are_not_typed():
    data = f"--train_data {write('a.csv', click_rows(0))}"
    mlp(f"{data} --l2 3 --blend false --stop_after_steps 1", 75)
    assert "partner" not in mlp(data)
    assert load()["settings"]["l2"] == 3


def ordered_texts(seed):
    """The label depends on the order of two words."""
    pairs = np.random.default_rng(seed).permuted(np.tile(["dog", "man"], (200, 1)), axis=1)
    return ["text,label", *(f"case {n} {first} bites {second},{first}" for n, (first, second) in enumerate(pairs))]


def test_the_text_partner_reads_pairs_and_is_part_of_the_stored_model(capsys):
    data = f"--train_data {write('a.csv', ordered_texts(0))} --test_data {write('b.csv', ordered_texts(1))}"
    summary = texts(f"{data} --child_lr_max 1e-9 --child_lr_min 0")
    assert summary["network"]["test"]["accuracy"] < 0.9
    assert summary["test"]["accuracy"] == summary["partner"]["test"]["accuracy"] == 1
    capsys.readouterr()
    texts("--predict b.csv")
    assert f"loss={summary['test']['loss']:.5g}" in said(capsys)
    texts("--predict b.csv --blend false")
    out = said(capsys)
    assert f"loss={summary['network']['test']['loss']:.5g}" in out
    assert "most often confused:" in out and " was taken for " in out


def test_a_text_without_a_known_word_gets_a_note():
    texts(f"--train_data {write('a.csv', sentence_rows(0))}")
    texts(f"--predict {write('new.csv', ['text', 'qqq zzz', 'qqq great'])}")
    assert [row["note"] for row in table()] == ["no known word", ""]


def test_text_training_stops_once_validation_stalls():
    flags = f"--train_data {write('a.csv', sentence_rows(0))} --num_epochs 30 --batch_size 200 --patience 2"
    summary = texts(flags)
    assert summary["steps"] == summary["best_step"] + 2 < 30
    assert texts(flags) == summary


def write_encoder(folder, seed):
    transformers = pytest.importorskip("transformers")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "great", "aw", "##ful", "middling", "film"]
    transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(seed)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(pieces), **sizes)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("most, kept", [(100, 100), (20, 0)])
def test_of_more_texts_than_its_limit_the_kernel_takes_a_sample_unless_that_is_too_thin(most, kept, monkeypatch):
    monkeypatch.setattr("common.sentences.partner.MAX_ANCHORS", most)
    texts(f"--train_data {write('a.csv', sentence_rows(0)[:150])} --encoder {write_encoder('bert', 0)}")
    assert len(load()["partner"].get("anchors", ())) == kept


def test_an_encoder_is_stored_by_name_and_checked_by_its_weights(capsys):
    data = f"--train_data {write('a.csv', sentence_rows(0))} --test_data {write('b.csv', sentence_rows(1))}"
    flags = f"{data} --encoder {write_encoder('bert', 0)}"
    texts(f"{flags} --stop_after_steps 3", 75)
    summary = texts(data)
    assert texts(f"{flags} --restart")["test"] == summary["test"]
    assert load()["model"]["init_conv.conv.weight"].shape[1] == 128 + 16
    Path("bert").rename("moved")
    capsys.readouterr()
    texts("--predict b.csv --encoder moved")
    assert f"loss={summary['test']['loss']:.5g}" in said(capsys)
    write_encoder("bert", 1)
    texts("--predict b.csv", 2)
    assert "other weights" in said(capsys)
    texts(flags, 2)
    assert "other weights" in said(capsys)


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda: [path.unlink() for path in Path("bert").glob("tokenizer*")], "has no tokenizer files"),
        (lambda: edit("bert/config.json", '"num_hidden_layers": 1', '"num_hidden_layers": 2'), "lacks 16 of its"),
        (lambda: edit("bert/tokenizer.json", '"great"', '"grand"'), "another vocabulary"),
    ],
    ids=["no tokenizer", "weights missing", "other vocabulary"],
)
def test_a_spoilt_encoder_is_refused(spoil, message, capsys):
    flags = f"--train_data {write('a.csv', sentence_rows(0))} --encoder {write_encoder('bert', 0)}"
    texts(f"{flags} --stop_after_steps 1", 75)
    spoil()
    for command in (flags, "--predict a.csv"):
        texts(command, 2)
        assert message in said(capsys)


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.mark.parametrize("kind", ["XLNetModel", "DPRQuestionEncoder", "RobertaModel"])
def test_other_kinds_of_encoder_give_each_word_a_vector(kind):
    transformers = pytest.importorskip("transformers")
    write_encoder("other", 0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"d_head": 8} if kind == "XLNetModel" else {"max_position_embeddings": 8, "pad_token_id": 0}
    model = getattr(transformers, kind)
    model(model.config_class(vocab_size=10, **sizes)).save_pretrained("other")
    texts(f"--train_data {write('a.csv', sentence_rows(0))} --encoder other")
    model = train_textnas.load("out")
    alone = model.predict(["great film"])["p_ja"]
    assert model.predict(["great film", "awful " * 20])["p_ja"][:1] == pytest.approx(alone, abs=1e-3)


def test_an_encoders_own_code_is_never_run(capsys):
    write_encoder("bert", 0)
    write("bert/own.py", ["open('ran', 'w')"])
    write("bert/config.json", ['{"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModel": "own.B"}}'])
    texts(f"--train_data {write('a.csv', sentence_rows(0))} --encoder bert", 2)
    assert "cannot load --encoder" in said(capsys)
    assert not Path("ran").exists()


def test_without_transformers_one_message_names_it(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    texts(f"--train_data {write('a.csv', sentence_rows(0))} --encoder bert", 2)
    assert "pip install transformers" in said(capsys)


def test_the_molecule_partner_is_stored_and_its_error_bars_hold():
    pytest.importorskip("rdkit")
    header, *rows = molecule_rows(0)
    write("a.csv", [header, *rows, *molecule_rows(1)[1:], *molecule_rows(2)[1:]])
    summary = molecules(f"--train_data a.csv --test_data {write('b.csv', molecule_rows(3))} --valid_fraction 0.3")
    assert summary["partner"]["test"]["rmse"] < 0.25 * summary["baseline"]["rmse"]
    molecules("--predict b.csv")
    errors = abs(np.array(column()) - column("y", "b.csv"))
    assert errors.mean() == pytest.approx(summary["test"]["mae"], rel=1e-4)
    covered = (errors <= 1.96 * np.array(column("std"))).mean()
    assert covered == pytest.approx(summary["test"]["coverage"])
    assert 0.88 < covered < 1

    known = rows[0].split(",")[1]
    molecules(f"--predict {write('new.csv', ['smiles', known, known + 'Cl', 'BrP(Br)Br'])}")
    same, near, far = column("similarity")
    assert same == 1 > near > far == 0
    assert column("std") == sorted(column("std"))


def test_the_molecule_partner_learns_several_classes_whatever_the_order_of_atoms():
    pytest.importorskip("rdkit")
    smiles = [row.split(",")[1] for row in molecule_rows(0)[1:]]
    rows = [f"{one},{'sulfur' if 's' in one else 'fluorine' if 'F' in one else 'plain'}" for one in smiles]
    summary = molecules(f"--train_data {write('a.csv', ['smiles,kind', *rows])} --valid_fraction 0.3")
    assert summary["partner"]["valid"]["accuracy"] == 1
    molecules(f"--predict {write('new.csv', ['smiles', 'FCC(C)N', 'NC(CF)C'])}")
    first, second = column("p_fluorine")
    assert first == pytest.approx(second, abs=1e-5) and first > 0.5


@pytest.mark.parametrize("two_classes, split", [(True, "scaffold"), (False, "random")])
def test_small_sets_keep_the_last_weights_and_classifiers_validate_on_new_scaffolds(two_classes, split):
    pytest.importorskip("rdkit")
    sizes = [(a, b) for a in range(1, 12) for b in range(1, 12)]
    rows = [f"C1{'C' * a}C1N2{'C' * b}C2,{a % 2 if two_classes else a / 2}" for a, b in sizes]
    summary = molecules(f"--train_data {write('a.csv', ['smiles,y', *rows])} --max_epoch 3")
    assert summary["best_step"] == summary["steps"]
    assert [load()["settings"][name] for name in ("split", "keep")] == [split, "last"]


def test_a_network_far_behind_its_partner_is_trained_to_the_end():
    pairs = [f"u{user},i{item}" for user in range(1200) for item in range(user % 10, 200, 10)]
    summary = ratings(
        f"--train_data {write('a.csv', ['user,item', *pairs])} --num_epochs 10 --batch_size 600 --lr 1e-9"
    )
    assert summary["steps"] == 20 and summary["valid"]["ndcg"] > 0.9


def test_ease_scores_a_known_user_as_it_would_a_new_one_with_those_items():
    rows, columns = np.nonzero(np.random.default_rng(0).random((20, 30)) < 0.3)
    known = Ratings.build(rows, columns, np.ones(len(rows), np.float32), (20, 30))
    ease = Ease(known, implicit=True, exponent=0.25)
    ease.solve(10)
    torch.testing.assert_close(ease._reconstruct(ease.x, np.arange(20)), ease._reconstruct(ease.x), atol=2e-3, rtol=0)


def test_without_an_inverse_ease_gives_nearly_the_same(monkeypatch):
    x = (np.random.default_rng(0).random((100, 30)) < 0.3).astype(np.float32)
    known = Ratings.build(*x.nonzero(), x[x > 0], x.shape)
    found = []
    for side in (30, 29):
        monkeypatch.setattr("common.ratings.partner.MAX_SIDE", side)
        ease = Ease(known, implicit=True, exponent=0.25)
        assert ("inverse" in ease.solve(25)) == (side == 30)
        found.append(ease(known).exp()[x == 0])
    torch.testing.assert_close(*found, atol=0.01, rtol=0.05)


def test_many_interactions_need_no_inverse_and_are_served_as_they_were_scored(monkeypatch):
    monkeypatch.setattr("common.ratings.partner.MAX_SIDE", 10)
    pairs = [f"u{user},i{item}" for user in range(100) for item in range(user % 10, 200, 10)]
    train = write("a.csv", ["user,item", *(pair for n, pair in enumerate(pairs) if n % 7)])
    summary = ratings(
        f"--train_data {train} --test_data {write('b.csv', ['user,item', *pairs[::7]])} --cutoff 2 --lr 1e-9"
    )
    assert "inverse" not in load()["partner"]
    assert summary["test"]["ndcg"] > 0.95 and summary["test"]["recall"] < 0.8  # most users have three test items
    ratings("--recommend 2")
    assert np.mean([f"{row['user']},{row['item']}" in pairs for row in table("out/recommendations.csv")]) > 0.95

    monkeypatch.setattr("common.ratings.polynomial.MAX_ENTRIES", 1000)  # of 1,714, so it learns from a sample
    summary = ratings("--train_data a.csv --test_data b.csv --cutoff 2 --restart")
    assert summary["partner"]["test"]["ndcg"] > 0.95
