"""The tables that people give to --fit, and the kernel's shortcuts."""

import fcntl
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import train_gp as trainer
from benchmarks.timing import peak_bytes
from common import checkpoint, regression
from common.regression import process
from common.regression.fitted import Regression, plain_kernel, plain_matrix
from common.regression.process import Kernel, cholesky, nmll
from common.regression.seasons import find_seasons
from tests.helpers import GOLDEN, QUICK_FLAGS, column, load, runner, same_weights, table, write

pytestmark = pytest.mark.usefixtures("in_empty_folder", "network")
run = runner(trainer)
SNAPSHOT = GOLDEN / "gp/model_snapshot_final.pth"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, worker_id):
    """The demo's run. Of the test processes, the first trains it, and the others find it finished."""
    base = tmp_path_factory.getbasetemp()
    shared = base if worker_id == "master" else base.parent
    with (shared / "gp.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert trainer.main(["--output_dir", str(shared / "gp"), "--threads", "1", "--silent"]) == 0
        return shutil.copytree(shared / "gp", tmp_path_factory.mktemp("gp"), dirs_exist_ok=True)


@pytest.fixture
def network(trained, in_empty_folder):
    shutil.copytree(trained, "out")


def true_function(x):
    return 100 + 10 * np.sin(5 * x[:, 0])


def rows(count, seed=0, noise=0.1, columns=2):
    """The lines of a table whose target is the true function plus a noise of deviation 10 * `noise`."""
    random = np.random.default_rng(seed)
    x = random.random((count, columns))
    y = true_function(x) + 10 * random.normal(0, noise, count)
    names = [f"x{k}" for k in range(columns)]
    lines = [",".join([*names, "y"])]
    for row in np.column_stack([x, y]).round(4):
        lines.append(",".join(map(str, row)))
    return lines


def arrays(lines):
    values = np.loadtxt(lines[1:], delimiter=",")
    return values[:, :-1], values[:, -1]


def predict(train, new, flags=""):
    """The means and the deviations, as the two rows of an array."""
    run(f"--fit {write('a.csv', train)} --predict {write('new.csv', new)} {flags}")
    return np.array([column(name, "new.predictions.csv") for name in ("prediction", "std")])


def logged(name, text):
    """The first value of `name=` in a log."""
    return float(re.search(rf"\b{name}=(\S+)", text)[1])


def rms(values):
    return np.square(values).mean() ** 0.5


@pytest.mark.parametrize("noise, flags", [(0.05, ""), (2.0, ""), (0.5, "--refine 15")])
@pytest.mark.parametrize("copies", [1, 3])
def test_error_bars_are_honest_whatever_the_noise_or_repeats(noise, flags, copies):
    header, *train = rows(300, 0, noise)
    new = rows(600, 1, noise)
    mean, deviation = predict([header, *train * copies], new, flags)
    _, y = arrays(new)
    errors = y - mean
    assert 0.9 <= (abs(errors) <= 1.96 * deviation).mean() <= 0.99
    assert rms(errors) == pytest.approx(10 * noise, rel=0.2)


def test_equal_outcomes_at_the_same_inputs_are_separate_observations():
    hits = {0, 3, 5, 7, 9, 11, 13, 15, 17, 19}  # one even number in ten, and nine odd ones
    lines = [f"{n % 2},{int(n % 20 in hits)}" for n in range(400)]
    mean, deviation = predict(["level,hit", *lines], ["id,level", "a,0", "b,1"])
    assert mean == pytest.approx([0.1, 0.9], abs=0.02)
    assert deviation == pytest.approx(0.9 / 1.96, abs=0.02)  # one row in ten is 0.9 off, so the interval must reach it
    assert table("new.predictions.csv")[1]["id"] == "b"


def test_refining_raises_the_likelihood_and_learns_the_noise():
    x, y = arrays(rows(200, noise=0.3, columns=4))
    model = trainer.load("out").network

    def nmll_of(gp):
        part = gp.parts["network"]
        inputs = gp.scaled(x)
        targets = inputs.new_tensor((y - gp.y_mean) / gp.y_deviation)
        return nmll(part.kernel, inputs[None], targets[None], part.noise, free_scale=True)

    refined = Regression(model, x, y, refine=30)
    assert nmll_of(refined) < nmll_of(Regression(model, x, y))
    assert refined.amplitude * refined.parts["network"].noise ** 0.5 == pytest.approx(3, rel=0.25)


def test_the_report_finds_the_column_that_matters_and_leaves_the_run_alone(capsys):
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    run(f"--fit {write('a.csv', rows(150, columns=3))}")
    scores, _, ranking = capsys.readouterr().out.partition("folds:\n")[2].partition("shuffled):\n")
    ranking = ranking.splitlines()[:3]
    assert logged("rows", scores) == 150
    assert 1 <= logged("rmse", scores) < 1.4  # the noise alone gives 1
    assert 0.9 <= logged("coverage", scores) < 1
    best_possible = -math.log(2 * math.pi * math.e) / 2
    assert logged("log_likelihood", scores) == pytest.approx(best_possible, abs=0.3)
    moves = [float(line.split()[1]) for line in ranking]
    assert ranking[0].startswith("  x0")
    assert moves[0] > 5 * moves[1]
    predict(rows(20), rows(5))
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_results_do_not_vary_with_the_run_the_row_order_or_a_constant_column():
    header, *train = rows(500)
    new = rows(9, 1)
    expected = predict([header, *train], new, "--refine 3")
    assert predict([header, *reversed(train)], new, "--refine 3 --seed 5") == pytest.approx(expected, rel=1e-5)
    with_constant = [f"c,{header}", *(f"7,{row}" for row in train)]
    assert (predict(with_constant, new, "--refine 3") == expected).all()


@pytest.mark.parametrize("columns, largest_error", [(1, 0.3), (60, 1.2)])
def test_any_number_of_columns(columns, largest_error):
    """Predicting the mean would be off by about 7."""
    new = rows(50, 1, columns=columns)
    mean, deviation = predict(rows(200, columns=columns), new)
    x, y = arrays(new)
    assert rms(mean - true_function(x)) < largest_error
    assert rms((y - mean) / deviation) == pytest.approx(1, abs=0.3)


def test_text_gaps_and_ids_are_handled_and_told(capsys):
    lines = ["id,y,colour,remark,x,skip"]
    for n in range(60):
        y = 10 * (n % 2) + n / 50
        lines.append(f"r{n},{y},{'ab'[n % 2]},note {n},{n},1.{n}")
    lines += ["r60,,a,n,1,1", "r61,1,a,n,NA,1"]
    new = ["x,colour,id", "30,b,first", ",a,second", "30,c,third"]
    mean, _ = predict(lines, new, "--target y --ignore skip")
    assert mean[:2] == pytest.approx([10.6, 0.6], abs=0.5)
    assert table("new.predictions.csv")[2]["id"] == "third"
    out, err = capsys.readouterr()
    for words in ("categories: colour", "ignored: skip", "row ids: id"):
        assert words in out
    for words in ("left out: remark", "a.csv: 1 missing cells", "1 rows without a target", "new.csv: 1 cells have a"):
        assert words in err


def test_a_constant_target(capsys):
    lines = ["x,y", *(f"{n},0.1" for n in range(30))]
    assert predict(lines, ["x", "3", "99"]).tolist() == [[0.1, 0.1], [0, 0]]
    assert "the target is constant" in capsys.readouterr().err
    run("--fit a.csv --refine 2")
    assert "rows=30 rmse=0 coverage=1 " in capsys.readouterr().out


class EditedNet(trainer.KernelNet):
    """It has a layer and an argument that the shapes of upstream's weights do not tell of."""

    def __init__(self, mixtures):
        sizes = "--att1_hidden_dim 8 --num_attentions1 1 --num_attentions2 1 --hidden_dim_var 4 --hidden_dim_weights 4"
        super().__init__(
            trainer.build_parser().read(f"{sizes} --num_mix {mixtures} --dropout 0 --block_dropout 0".split())
        )
        self.added = nn.Sequential(nn.Dropout(0.5), nn.Linear(mixtures, mixtures))

    def forward(self, x, y, columns, points=None):
        outputs = super().forward(x, y, columns)
        return outputs | {"var": self.added(outputs["var"].log()).exp()}


def test_fit_applies_the_network_that_build_model_makes(monkeypatch):
    monkeypatch.setattr(trainer, "build_model", lambda args: EditedNet(args.num_mix))
    run("--restart --max_epoch 1 --num_sets 4 --subsample_size 4 --num_mix 3")
    model = EditedNet(3)
    model.load_state_dict(load()["model"])
    train = rows(40)
    new = rows(5, 1)
    expected = Regression(model, *arrays(train), 25, True, True).predict(arrays(new)[0])["blend"]
    assert predict(train, new) == pytest.approx(expected, rel=1e-6)


def test_fitting_has_no_dropout_and_leaves_each_module_in_its_mode():
    model = EditedNet(3)
    model.self_attentions1.eval()
    modes = [module.training for module in model.modules()]
    x, y = arrays(rows(40))
    first = Regression(model, x, y).parts["network"].kernel
    second = Regression(model, x, y).parts["network"].kernel
    assert torch.equal(first.var, second.var)
    assert [module.training for module in model.modules()] == modes

    assert not trainer.load("out").network.training
    assert not trainer.load(SNAPSHOT).network.training


def test_a_failed_cholesky_is_retried():
    singular = torch.ones(50, 50) - 1e-5 * torch.eye(50)
    factor = cholesky(singular, 0.0)
    torch.testing.assert_close(factor @ factor.T, singular, rtol=0, atol=1e-3)
    assert cholesky(-singular, 0.0).isnan().all()


def plain_factors(kernel, a, b):
    t = (a[:, :, None] - b[:, None])[..., None]  # (B, rows, others, D, 1)
    var, weights, mu = (field[:, None, None] for field in kernel)
    terms = (-2 * math.pi**2 * var * t**2).exp() * (2 * math.pi * mu * t).cos()
    return (weights * terms).sum(4).permute(0, 3, 1, 2)


@pytest.mark.parametrize("scale", [0.1, 5, 1e12], ids=["near", "far", "huge distances"])
def test_the_factors_and_their_gradients_are_those_of_the_plain_formula(scale):
    torch.manual_seed(0)
    kernel = Kernel(*torch.rand(3, 2, 3, 4, dtype=torch.float64))
    a = scale * torch.rand(2, 5, 3, dtype=torch.float64)
    b = scale * torch.rand(2, 6, 3, dtype=torch.float64)
    inputs = [tensor.requires_grad_() for tensor in (*kernel, a, b)]
    found = kernel.factors(a, b)
    expected = plain_factors(kernel, a, b)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)
    direction = torch.randn_like(found)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, direction),
        torch.autograd.grad(expected, inputs, direction),
        rtol=1e-9,
        atol=1e-12,
    )


def test_the_matrix_of_a_plain_kernel_is_that_of_the_general_form():
    x = torch.rand(30, 3, dtype=torch.float64)
    kernel = plain_kernel(x)
    kernel.var.requires_grad_()
    found = plain_matrix(kernel, x)
    expected = kernel.matrix(x[None])[0]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(matrix.sum(), kernel.var) for matrix in (found, expected)))


def test_blocks_that_are_computed_again_give_the_same_gradient(monkeypatch):
    x = torch.rand(1, 40, 3)
    kernel = Kernel(torch.rand(1, 3, 2, requires_grad=True), torch.full((1, 3, 2), 0.5))

    def gradient():
        return torch.autograd.grad(nmll(kernel, x, x[..., 0], 0.1), kernel.var)

    with_kept_blocks = gradient()
    monkeypatch.setattr(process, "BLOCK_VALUES", 300)
    torch.testing.assert_close(gradient(), with_kept_blocks)


@pytest.mark.parametrize(
    "lines, flags, message",
    [
        (["x,y", *(f"{n},2" for n in range(10_001))], "", "more than 10,000 rows"),
        (["x,y", "1,a", "2,b", "3,c"], "", "line 2, column 2"),
        (["x,y", "1,1", "2,2"], "", "at least 3 rows"),
        (rows(9), "--target z", "x0, x1, y"),
        (rows(9), "--predict a.csv --predictions_path a.csv", "overwrite"),
        (rows(9), "--predict new.csv --predictions_path a.csv", "overwrite"),
        (rows(9), "--train_data a.csv", "generated data"),
    ],
)
def test_bad_input_is_named(lines, flags, message, capsys):
    run(f"--fit {write('a.csv', lines)} {flags}", 2)
    assert message in capsys.readouterr().err


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads its memory from /proc")
def test_5000_rows_of_20_columns_fit_in_2_gb():
    write("a.csv", rows(5000, columns=20))
    write("new.csv", rows(9, 1, columns=20))
    flags = ["--output_dir", "out", "--silent", "--fit", "a.csv", "--predict", "new.csv"]
    root = str(Path(trainer.__file__).parent)
    code = f"import sys; sys.path.insert(0, {root!r}); import train_gp; assert not train_gp.main()"
    assert peak_bytes(code, flags) < 2e9


@pytest.mark.parametrize("name, count", [("housing", 506), ("yacht_hydrodynamics", 308)])
def test_public_tables(real_data, name, count, capsys):
    run(f"--fit {real_data}/uci/{name}.data")
    out = capsys.readouterr().out
    assert f"{count} rows" in out
    assert 0.88 <= logged("coverage", out) <= 0.99
    assert logged("rmse", out) < 0.5 * logged("rmse", out.partition("baseline")[2])


def test_names_that_differ_only_in_case_are_kept_apart():
    grid = [f"{d},{D},{10 * D - d}" for d in range(1, 7) for D in range(1, 7)]
    write("t.csv", ["d,D,y", *grid])
    run(f"--fit t.csv --predict {write('new.csv', ['D,d', '5,2'])}")
    assert column(path="new.predictions.csv") == pytest.approx([48], abs=1)


def test_an_id_is_carried_through_whatever_its_case():
    header, *lines = rows(30)
    write("t.csv", [f"id,{header}", *(f"{n},{line}" for n, line in enumerate(lines))])
    run(f"--fit t.csv --predict {write('new.csv', ['ID,x0,x1', 'a7,0.5,0.5'])}")
    assert [row["ID"] for row in table("new.predictions.csv")] == ["a7"]


def fit_with_no_folder(flags, capsys):
    assert trainer.main(flags.split()) == 0
    return capsys.readouterr().out


def test_the_included_network_answers_unless_another_is_named(capsys):
    write("a.csv", rows(60))
    out = fit_with_no_folder("--fit a.csv", capsys)
    assert "the network that comes with" in out
    assert logged("rmse", out) < 1.5
    assert Path("a.fit.png").read_bytes().startswith(b"\x89PNG")
    assert not Path("runs").exists()
    shutil.copytree("out", "runs/train_gp")
    assert fit_with_no_folder("--fit a.csv", capsys) == out
    for naming in ("--output_dir runs/train_gp", "--checkpoint runs/train_gp/best.pt", "--preset tuned"):
        assert "model: runs/train_gp/best.pt" in fit_with_no_folder(f"--fit a.csv --refine 0 {naming}", capsys)
    included = checkpoint.load(regression.NETWORK, trainer.TRAINER)["model"]
    assert same_weights(trainer.load().network.state_dict(), included)


def test_the_closing_line_applies_the_network_that_was_trained(capsys):
    out = fit_with_no_folder(f"--preset tuned {QUICK_FLAGS['train_gp']}", capsys)
    flags = re.search("next: python train_gp.py (.*)", out)[1]
    assert flags == "--output_dir runs/train_gp --fit TABLE"
    write("TABLE", rows(9))
    assert "model: runs/train_gp/best.pt" in fit_with_no_folder(f"{flags} --refine 0 --blend false", capsys)


def test_the_method_is_that_of_the_run_and_the_table_flags_are_not(capsys):
    flags = f"{QUICK_FLAGS['train_gp']} --num_sets 32 --target x0 --valid_fraction 0.5"
    run(f"{flags} --restart --refine 1 --seasons false --stop_after_steps 1", 75)
    run(f"{flags} --refine 2")  # a resume may change one, and keeps the other
    write("a.csv", rows(20))
    capsys.readouterr()
    run("--fit a.csv --blend false")
    out = capsys.readouterr().out
    for words in ("refine=2 seasons=False blend=False", "target: y", "in 10 folds"):
        assert words in out
    run(f"--fit a.csv --checkpoint {SNAPSHOT}")
    assert "refine=0 seasons=False blend=False" in capsys.readouterr().out


def test_the_included_network_is_that_of_the_tuned_preset():
    settings = checkpoint.load(regression.NETWORK, trainer.TRAINER)["settings"]
    assert {name: settings[name] for name in trainer.TUNED} == trainer.TUNED


def test_the_noise_goes_as_low_as_the_data_asks(capsys):
    write("a.csv", rows(150, noise=0))  # the rounding of the inputs leaves about 0.001
    assert logged("rmse", fit_with_no_folder("--fit a.csv", capsys)) < 0.003


def test_a_seasonal_series_is_forecast(capsys):
    months = np.arange(240)
    values = 300 + months / 10 + 3 * np.sin(2 * np.pi * months / 12) + np.random.default_rng(0).normal(0, 0.2, 240)
    write("a.csv", ["month,value", *(f"{month},{value}" for month, value in enumerate(values))])
    out = fit_with_no_folder("--fit a.csv --split last --valid_fraction 0.2", capsys)
    assert float(re.search(r"month repeats every (\S+)", out)[1]) == pytest.approx(12, abs=0.02)
    assert logged("rmse", out) < 0.4


@pytest.mark.parametrize("seed", range(10))
def test_neither_noise_nor_a_random_walk_has_seasons(seed):
    random = np.random.default_rng(seed)
    noise = random.normal(size=400)
    assert find_seasons(random.random((400, 10)), noise) == []
    assert find_seasons(np.arange(400.0)[:, None], noise.cumsum()) == []
