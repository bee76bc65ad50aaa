"""The tables that people give to --fit."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import train_gp as trainer
from benchmarks.timing import peak_bytes
from tests.helpers import column, runner, table, write

pytestmark = pytest.mark.usefixtures("in_empty_folder", "network")
run = runner(trainer)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("gp")
    assert trainer.main(["--output_dir", str(folder), "--threads", "1", "--silent"]) == 0
    return folder


@pytest.fixture
def network(trained, in_empty_folder):
    shutil.copytree(trained, "out")


def rows(count, seed=0, noise=0.1, columns=2):
    random = np.random.default_rng(seed)
    x = random.random((count, columns))
    y = 100 + 10 * (np.sin(5 * x[:, 0]) + random.normal(0, noise, count))
    return [",".join([*(f"x{k}" for k in range(columns)), "y"]), *(",".join(map(str, r)) for r in np.c_[x, y].round(4))]


def predict(train, new, flags=""):
    run(f"--fit {write('a.csv', train)} --predict {write('new.csv', new)} {flags}")
    return np.array([column(name, "new.predictions.csv") for name in ("prediction", "std")])


@pytest.mark.parametrize("noise, flags", [(0.05, ""), (2.0, ""), (0.5, "--refine 15")])
@pytest.mark.parametrize("copies", [1, 3])
def test_error_bars_are_honest_whatever_the_noise_or_repeats(noise, flags, copies):
    train, new = rows(300, 0, noise), rows(600, 1, noise)
    mean, deviation = predict(train + train[1:] * (copies - 1), new, flags)
    errors = np.loadtxt(new[1:], delimiter=",")[:, -1] - mean
    assert 0.9 <= (abs(errors) <= 1.96 * deviation).mean() <= 0.99 and errors.std() < 15 * noise


def test_equal_outcomes_at_the_same_inputs_are_separate_observations():
    lines = ["level,hit", *(f"{n % 2},{int(n % 20 in (0, 3, 5, 7, 9, 11, 13, 15, 17, 19))}" for n in range(400))]
    mean, deviation = predict(lines, ["id,level", "a,0", "b,1"])
    assert mean == pytest.approx([0.1, 0.9], abs=0.02) and deviation.max() < 0.5
    assert table("new.predictions.csv")[1]["id"] == "b"


def test_refining_raises_the_likelihood_and_learns_the_noise():
    data = np.loadtxt(rows(200, noise=0.3, columns=4)[1:], delimiter=",")
    model, found = trainer.model_of(torch.load("out/best.pt")["model"]), []
    for steps in (0, 30):
        gp = trainer.Regression(model, data[:, :-1], data[:, -1], steps)
        y = gp.tensor((data[:, -1] - gp.y_mean) / gp.y_deviation)
        found.append(trainer.nmll(gp.posterior.kernel, gp.scaled(data[:, :-1])[None], y[None], gp.noise, True))
    assert found[1] < found[0] and gp.y_deviation * gp.amplitude * gp.noise**0.5 == pytest.approx(3, rel=0.25)


def test_the_report_finds_the_column_that_matters_and_writes_nothing(capsys):
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    run(f"--fit {write('a.csv', rows(150, columns=3))}")
    scores, _, *ranking = capsys.readouterr().out.partition("folds:\n")[2].splitlines()
    assert "rows=150 rmse=1." in scores and "coverage=0.9" in scores and "log_likelihood" in scores
    moves = [float(line.split()[1]) for line in ranking]
    assert ranking[0].startswith("  x0") and moves[0] > 5 * moves[1]
    predict(rows(20), rows(5))
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_results_do_not_vary_with_the_run_the_row_order_or_a_constant_column():
    train, new = rows(500), rows(9, 1)
    expected = predict(train, new, "--refine 3")
    assert predict(train[:1] + train[:0:-1], new, "--refine 3 --seed 5") == pytest.approx(expected, rel=1e-5)
    assert (predict([f"{7 if n else 'c'},{row}" for n, row in enumerate(train)], new, "--refine 3") == expected).all()


@pytest.mark.parametrize("columns", [1, 60])
def test_any_number_of_columns(columns):
    mean, deviation = predict(rows(200, columns=columns), rows(50, 1, columns=columns))
    assert np.isfinite(mean).all() and (deviation > 0).all() and 85 < mean.mean() < 115


def test_text_gaps_and_ids_are_handled_and_told(capsys):
    lines = ["id,y,colour,remark,x,skip"] + [
        f"r{n},{10 * (n % 2) + n / 50},{'ab'[n % 2]},note {n},{n},1.{n}" for n in range(60)
    ]
    lines += ["r60,,a,n,1,1", "r61,1,a,n,NA,1"]
    mean, _ = predict(lines, ["x,colour,id", "30,b,first", ",a,second", "30,c,third"], "--target y --ignore skip")
    out, err = capsys.readouterr()
    assert mean[:2] == pytest.approx([10.6, 0.6], abs=0.5) and table("new.predictions.csv")[2]["id"] == "third"
    assert all(line in out for line in ("categories: colour", "ignored: skip", "row ids: id"))
    assert all(
        words in err
        for words in (
            "left out: remark",
            "a.csv: 1 missing cells",
            "1 rows without a target",
            "new.csv: 1 cells have a",
        )
    )


def test_a_constant_target():
    lines = ["x,y", *(f"{n},0.1" for n in range(30))]
    assert predict(lines, ["x", "3", "99"]).tolist() == [[0.1, 0.1], [0, 0]]
    run("--fit a.csv --refine 2")


def test_a_failed_cholesky_is_retried():
    singular = torch.ones(50, 50) - 1e-5 * torch.eye(50)
    factor = trainer.cholesky(singular, 0.0)
    torch.testing.assert_close(factor @ factor.T, singular, rtol=0, atol=1e-3)
    assert math.isnan(trainer.cholesky(-singular, 0.0).sum())


def test_blocks_that_are_computed_again_give_the_same_gradient(monkeypatch):
    x, var, gradients = torch.rand(1, 40, 3), torch.rand(1, 3, 2).requires_grad_(), []
    for values in (trainer.BLOCK_VALUES, 300):
        monkeypatch.setattr(trainer, "BLOCK_VALUES", values)
        loss = trainer.nmll(trainer.Kernel(var, torch.full((1, 3, 2), 0.5)), x, x[..., 0], 0.1)
        gradients += torch.autograd.grad(loss, var)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "lines, flags, message",
    [
        (["x,y", *["1,2"] * 10_001], "", "more than 10,000 rows"),
        (["x,y", "1,a", "2,b", "3,c"], "", "line 2, column 2"),
        (["x,y", "1,1", "2,2"], "", "at least 3 rows"),
        (rows(9), "--target z", "x0, x1, y"),
        (rows(9), "--predict a.csv --predictions_path a.csv", "overwrite"),
        (rows(9), "--train_data a.csv", "generated data"),
    ],
)
def test_bad_input_is_named(lines, flags, message, capsys):
    run(f"--fit {write('a.csv', lines)} {flags}", 2)
    assert message in capsys.readouterr().err


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads its memory from /proc")
def test_5000_rows_of_20_columns_fit_in_2_gb():
    new, root = write("new.csv", rows(9, 1, columns=20)), str(Path(trainer.__file__).parent)
    flags = f"--output_dir out --silent --fit {write('a.csv', rows(5000, columns=20))} --predict {new}".split()
    code = f"import sys; sys.path.insert(0, {root!r}); import train_gp; assert not train_gp.main()"
    assert peak_bytes(code, flags) < 2e9


@pytest.mark.parametrize("name, count", [("housing", 506), ("yacht_hydrodynamics", 308)])
def test_public_tables(real_data, name, count, capsys):
    run(f"--fit {real_data}/uci/{name}.data")
    out = capsys.readouterr().out
    assert f"{count} rows" in out and 0.88 <= float(out.partition("coverage=")[2].split()[0]) <= 0.99
