"""Reading, encoding and scoring click logs, which both click trainers share."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import torch

import train_ads_mlp
import train_autofis
from benchmarks.splits import write_criteo
from common.clicks import scores as click_scores
from common.clicks.encoder import UNKNOWN, row_ids
from common.clicks.rows import Order
from common.errors import InputError
from tests.helpers import click_data, column, load, runner, table, write
from tests.trainers import click_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")
ROWS = click_rows(0)
QUICK = {train_ads_mlp: "--maxEpoch 2 --epochSize 320", train_autofis: "--epochs 1 --validations 1"}


@pytest.fixture(params=QUICK, ids=lambda script: script.__name__)
def run(request):
    return lambda flags, status=0: runner(request.param)(f"{QUICK[request.param]} {flags}", status)


def encoded(lines, flags="", name="log.csv"):
    return click_data(["--train_data", write(name, lines), *flags.split()])


def roles(schema):
    names = [name or number for number, name in enumerate(schema["names"], 1)]
    return {
        role: [names[c] for c in np.atleast_1d(schema[role])] for role in ("label", "ids", "numeric", "categorical")
    }


def test_scores_match_values_worked_by_hand():
    p = np.array([0.8, 0.3, 0.6, 0.1])
    rows = click_scores.table(np.log(p / (1 - p)), {"label": np.array([1, 0, 0, 1]), "weight": np.array([1, 1, 2, 1])})
    assert click_scores.probabilities(rows[0], 0.1) == pytest.approx([0.285714, 0.041096, 0.130435, 0.010989], abs=1e-6)
    expected = {"auc": 0.5, "logloss": 0.280578, "ctr": 0.0625, "ne": 1.200121, "calibration": 1.658179}
    assert click_scores.score(rows, 0.1) == pytest.approx(expected, abs=1e-6)
    tally = click_scores.Tally({}, 0.1, window=2)
    tally.add_table(torch.from_numpy(rows[:, :3]))
    tally.add_table(torch.from_numpy(rows[:, 3:]))
    assert tally.scores() == pytest.approx(expected | {"examples": 4}, abs=1e-6)
    assert tally.latest() == click_scores.score(rows[:, 2:], 0.1)


@pytest.mark.parametrize("seed", range(3))
def test_auc_is_the_share_of_ordered_pairs_with_ties_as_half(seed):
    random = np.random.default_rng(seed)
    logits, labels, weights = random.integers(-3, 3, 50) / 1, random.integers(0, 2, 50), random.random(50)
    pairs = np.outer(weights * labels, weights * (1 - labels))
    expected = (pairs * (np.sign(logits[:, None] - logits) + 1) / 2).sum() / pairs.sum()
    rows = click_scores.table(logits, {"label": labels, "weight": weights})
    assert click_scores.score(rows)["auc"] == pytest.approx(expected)
    assert click_scores.score(rows[:, labels == 1])["auc"] is None


@pytest.mark.parametrize("rows", [5, 96, 101])
def test_every_pass_has_every_row_once(rows, monkeypatch):
    monkeypatch.setattr("common.clicks.rows.WINDOW_ROWS", 30)
    order = Order(rows, 8, seed=0, shuffle=True)
    first, second = (np.concatenate([order(lap * order.per_pass + k) for k in range(order.per_pass)]) for lap in (0, 1))
    assert sorted(first) == sorted(second) == list(range(rows)) and (first != second).any()


def test_roles_are_guessed_and_flags_overrule():
    lines = ["id,price,clicked,zone,ad_id,visits,site"]
    lines += [f"{n},{n % 9}.5,{n % 2},{[1005, 1002, 1010][n % 3]},{n % 7},{n % 11},s{n % 4}" for n in range(300)]
    guessed = {
        "label": ["clicked"],
        "ids": ["id"],
        "numeric": ["price", "visits"],
        "categorical": ["zone", "ad_id", "site"],
    }
    assert roles(encoded(lines).encoder["schema"]) == guessed
    schema = encoded(lines, "--numeric zone-ad_id --categorical 6 --ignore site --weight_column price").encoder[
        "schema"
    ]
    assert (
        roles(schema) == guessed | {"numeric": ["zone", "ad_id"], "categorical": ["visits"]} and schema["weight"] == 1
    )


def test_an_unnamed_row_number_is_no_feature():
    schema = encoded([ROWS[0], *(f"{n},{row}" for n, row in enumerate(ROWS[1:]))]).encoder["schema"]
    assert roles(schema) == {"label": ["click"], "ids": [1, "id"], "numeric": ["price"], "categorical": ["site", "ad"]}


@pytest.mark.parametrize("no, yes", [("-1", "+1"), ("false", "TRUE"), ("No", "Yes"), ("0.0", "1.0"), ("0E+00", "1E0")])
def test_spellings_of_labels(no, yes):
    data = encoded(["site,click", *(f"s{n % 3},{yes if n % 2 else no}" for n in range(20))], "--valid_fraction 0")
    assert data.train.arrays["label"].tolist() == [0, 1] * 10


@pytest.mark.parametrize(
    "row, message",
    [
        ("r,-1,s1,a1,1", "line 402, column 2: '-1' stands beside 0"),
        ("r,2,s1,a1,1", "line 402, column 2: '2' is not 0/1"),
        ("r,1,s1,a1,cheap", "line 402, column 5: 'cheap'"),
    ],
)
def test_a_bad_cell_is_named(row, message):
    with pytest.raises(InputError, match=message):
        encoded([*ROWS, row])


def test_the_latest_rows_are_held_out_and_do_not_shape_the_encoder():
    days = [9, 8, *range(1, 8), 1]
    lines = ["click,date,site,x", *(f"{d % 2},2024-01-0{d},{'late' if d > 7 else 'old'},{d}.5" for d in days)]
    data = encoded(lines, "--valid_fraction 0.2 --catch_up 0")
    assert data.encoder["values"] == [["old"]] and data.valid.arrays["ids"][:, 0].tolist() == [UNKNOWN] * 2
    assert data.train.arrays["dense"].mean() == pytest.approx(0, abs=1e-6) and data.valid.arrays["dense"].min() > 1


def test_small_chunks_give_the_same_cache(monkeypatch, capsys):
    whole = encoded(ROWS, "--split random")
    monkeypatch.setattr("common.tables.table.BLOCK_BYTES", 1500)
    assert (
        encoded(ROWS, "--split random").fingerprints == whole.fingerprints and "reusing" not in capsys.readouterr().out
    )


def test_a_resume_reuses_the_cache_and_rebuilds_a_broken_one(run, capsys):
    flags = f"--train_data {write('log.csv', ROWS)} --stop_after_steps 2"
    run(flags, 75)
    run(flags, 75)
    assert capsys.readouterr().out.count("reusing") == 1
    Path("out/cache/train/ids").write_bytes(b"short")
    assert run(flags, 75)["steps"] == 6 and "reusing" not in capsys.readouterr().out


def test_missing_rare_and_unseen_values_are_predicted(run, capsys):
    run(f"--train_data {write('log.csv', [*ROWS[:50], 'x,1,once,,NA', 'y,,s1,a1,1', *ROWS[50:]])} --min_count 2")
    assert "skipped 1 rows without a label" in capsys.readouterr().err
    new = ["price,ID,ad,site", "1,a,a1,never", "1,b,a1,once", "1,c,a1,s5", ",d,,", "1e300,=e,a1,s5"]
    run(f"--predict {write('new.csv', new)}")
    never, once, known, *rest = column()
    assert never == pytest.approx(once) and known != pytest.approx(never) and all(0 < p < 1 for p in rest)
    assert [row["id"] for row in table()] == ["a", "b", "c", "d", "'=e"]


def test_a_warm_start_matches_rows_by_value(run):
    run(f"--train_data {write('log.csv', ROWS)} --stack false")
    before = load()
    later = [ROWS[0], *(f"n{n},{n % 2},new,a1,1" for n in range(9)), *reversed(ROWS[1:])]
    rate = "--rateOfLearning 0" if before["trainer"] == "train_ads_mlp" else "--learning_rate 0"
    run(f"--train_data {write('later.csv', later)} --init_from out/best.pt --restart --stop_after_steps 1 {rate}", 75)
    name = next(name for name in before["model"] if name.startswith(("fields", "v_")))
    old, new = (dict(zip(row_ids(s["encoders"]), s["model"][name].tolist(), strict=True)) for s in (before, load()))
    assert ("site", "new") in new and all(new[key] == old[key] for key in old.keys() & new.keys())


@pytest.mark.parametrize(
    "layout, line",
    [
        ("positions", lambda n: f"{n % 2}:1 {5 + n % 3}:1 9:{n}.5"),
        ("fields", lambda n: f"0:{n % 2}:1" + " 1:7:1" * (n % 3 == 0)),
        ("indices", lambda n: f"{1 + n % 2}:0.5" + " 7:2" * (n % 3 == 0)),
        ("bag", lambda n: f"{n % 2}:1" + f" {10 + n}:0.1" * (n % 3 > 0)),
    ],
)
def test_libsvm_lines_are_learnt_and_predicted(layout, line, capsys):
    run = runner(train_ads_mlp)
    train = write("log.svm", [f"{2 * (n % 2) - 1} {line(n)}" for n in range(400)])
    assert run(f"--train_data {train} --maxEpoch 3")["valid"]["auc"] == 1 and f"by {layout}" in capsys.readouterr().out
    run(f"--predict {write('new.svm', [line(n) for n in range(4)])}")
    assert [p > 0.5 for p in column()] == [False, True, False, True]


@pytest.mark.parametrize(
    "name, rows, numeric, categorical",
    [
        ("criteo/train.txt", 10_109, 13, 26),
        ("criteo-samples/train.small.csv", 5000, 13, 26),
        ("criteo-samples/train_sample_4K.csv", 4584, 13, 26),
        ("avazu/train.csv", 8999, 0, 21),
        ("avazu/avazu_1w.txt", 10_000, 0, 21),
    ],
)
def test_public_logs_load_as_they_are(real_data, name, rows, numeric, categorical):
    data = click_data(["--train_data", f"{real_data / name}.gz"])
    schema = data.encoder["schema"]
    assert len(data.train) + len(data.valid) == rows
    assert (len(schema["numeric"]), len(schema["categorical"])) == (numeric, categorical)


@pytest.mark.parametrize("script", QUICK, ids=lambda script: script.__name__)
def test_criteo_is_learnt_and_its_unlabelled_file_predicted(real_data, script):
    train, test = write_criteo(real_data, Path())
    scores = runner(script)(f"--train_data {train} --test_data {test}")["test"]
    assert scores["auc"] >= 0.755 and scores["logloss"] <= 0.466
    runner(script)(f"--predict {real_data / 'criteo/test.txt.gz'} --predictions_path p.csv.gz")
    probabilities = np.loadtxt(gzip.decompress(Path("p.csv.gz").read_bytes()).splitlines(), delimiter=",", skiprows=1)
    assert len(probabilities) == 10_000 and 0.2 < probabilities[:, 1].mean() < 0.3


def test_doubtful_files_are_not_read_silently(run, capsys):
    run(f"--train_data {write('log.csv', [ROWS[0], *sorted(ROWS[1:], key=lambda row: row.split(',')[1])])}")
    run(f"--predict {write('new.csv', ['id,click,publisher,advert,price', 'a,1,s1,a1,2'])}")
    err = capsys.readouterr().err
    assert "only one class" in err and "publisher as site" in err
    run(
        f"--train_data {write('b.csv', ['mobile,bought,site', *(f'{n % 2},{n // 9},s' for n in range(18))])} --restart",
        2,
    )
    assert "mobile, bought" in capsys.readouterr().err


def test_a_libffm_field_with_several_entries_loses_none():
    data = encoded(["0", *(f"{n % 2} 0:{n}:1 0:{500 + n}:1" for n in range(300))], "--valid_fraction 0", "log.ffm")
    assert len(data.train.arrays["keys0"]) == 600
