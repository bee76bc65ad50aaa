"""The GP trainer against upstream's numbers, files and commands."""

import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import train_gp as trainer
from common import regression
from common.hardware import Hardware
from common.regression.process import Kernel, Posterior, nmll
from common.regression.sets import SEEDS, pieces
from common.upstream import ahgp, ahgp_protocol
from tests import helpers
from tests.helpers import DEVICES, load, runner, same_weights, table

pytestmark = pytest.mark.usefixtures("in_empty_folder")
run = runner(trainer)
GOLDEN = helpers.GOLDEN / "gp"
MODELS = {key: torch.tensor(value) for key, value in np.load(GOLDEN / "models.npz").items()}
CONFIG = f"-c {GOLDEN}/config.yaml"
SNAPSHOT = GOLDEN / "model_snapshot_final.pth"
PROTOCOL = f"{CONFIG} -t --test_model {SNAPSHOT} --test.data_path {GOLDEN}"
NOISE = 0.01


def under(prefix):
    return {key.removeprefix(prefix): value for key, value in MODELS.items() if key.startswith(prefix)}


def golden_set(number, where="cpu", dtype=torch.float32):
    return {key: value.to(where, dtype) for key, value in under(f"set{number}/").items()}


def model_of(weights):
    args = trainer.parse_flags(["--preset", "paper", "--dropout=0", "--block_dropout=0"])
    vars(args).update(ahgp.settings_of(weights))
    model = trainer.build_model(args)
    model.load_state_dict(weights)
    return model.eval()


def unpickled(path):
    return pickle.loads(Path(path).read_bytes())


def outputs_for(model, one):
    """What upstream stored for each set, under its names."""
    kernel = model.kernel(one["X"], one["f"])
    found = {name: value[0].T for name, value in kernel._asdict().items() if value is not None}
    found["K"] = kernel.matrix(one["X"][None])[0]
    posterior = Posterior(kernel, one["X"], one["f"], NOISE)
    found["post_mean"], found["post_var"] = torch.tensor(posterior(one["X_2"]))
    return found


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-9), (torch.float32, 2e-4)])
@pytest.mark.parametrize("kind", ["mu", "nomu"])
def test_kernels_posteriors_losses_and_gradients(kind, dtype, tolerance, where):
    def check(name, value):
        expected = MODELS[f"{kind}/{name}"]
        errors = (value.cpu().view_as(expected) - expected).abs()
        assert (errors <= tolerance * expected.abs().clamp(min=1)).all(), name

    weights = under(f"{kind}/w/")
    model = model_of(weights).to(where, dtype)
    assert list(model.state_dict()) == list(weights)
    sets = [golden_set(k, where, dtype) for k in range(3)]
    unseen_losses = []
    for k, one in enumerate(sets):
        for name, value in outputs_for(model, one).items():
            check(f"set{k}/{name}", value)
        kernel = model.kernel(one["X"], one["f"])
        unseen_losses.append(nmll(kernel, one["X_2"][None], one["f_2"][None], NOISE))
    check("nmll_test", torch.cat(unseen_losses))

    args = trainer.parse_flags(["--preset", "paper"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    noise = torch.tensor([NOISE], dtype=dtype)
    batch = [{"X": one["X"].cpu(), "f": one["f"].cpu(), "noise": noise} for one in sets]
    _, grad_norm, figures = trainer.train_step(model.train(), optimizer, batch, args, Hardware(torch.device(where)))
    assert figures["train_nmll"].item() == pytest.approx(MODELS[f"{kind}/nmll"].mean().item(), rel=tolerance)
    assert grad_norm.item() == pytest.approx(MODELS[f"{kind}/grad_norm"].item(), rel=tolerance)
    clipped_by = max(1, grad_norm.item() + 1e-6)
    stored_gradients = under(f"{kind}/grad/")
    assert stored_gradients
    for name in stored_gradients:
        check(f"grad/{name}", model.get_parameter(name).grad * clipped_by)


def test_padded_columns_and_data_parallels_split_change_nothing():
    model = model_of(under("mu/w/"))
    whole = golden_set(0)
    sets = [{"X": whole["X"][:, :width], "f": whole["f"]} for width in (3, 1, 2)]
    (piece,) = pieces(sets, torch.device("cpu"))
    x = piece["X"]
    y = piece["f"]
    kernel = Kernel(**model(x, y, piece["columns"]))
    alone = []
    for one in sets:
        own_kernel = model.kernel(one["X"], one["f"])
        alone.append(nmll(own_kernel, one["X"][None], one["f"][None], NOISE))
    torch.testing.assert_close(nmll(kernel, x, y, NOISE), torch.cat(alone), rtol=1e-4, atol=1e-4)

    halves = zip(x.chunk(2), y.chunk(2), piece["columns"].chunk(2), strict=True)
    split = [model(*half)["var"] for half in halves]
    torch.testing.assert_close(torch.cat(split), kernel.var)


def test_the_attention_with_dropout_is_the_fused_one_when_nothing_drops():
    block = trainer.Block(8, 1e-9)
    z = torch.randn(3, 5, 8)
    torch.testing.assert_close(block.train()(z), block.eval()(z))


def test_the_default_model_has_the_published_size():
    with torch.device("meta"):
        model = trainer.build_model(trainer.parse_flags(["--preset", "paper"]))
    assert sum(parameter.numel() for parameter in model.parameters()) == 5_455_636


def as_upstreams(one):
    return {"nmll_test" if key == "nmll_2" else key: value for key, value in one.items()}


def test_the_generator():
    golden = np.load(GOLDEN / "generator.npz")
    sets = list(map(as_upstreams, ahgp.generate(5, 3, (2, 5), 9)))
    for k in range(3):
        for key in ("X", "f", "nmll", "X_2", "f_2", "nmll_test"):
            expected = golden[f"{k}/{key}"].squeeze()
            np.testing.assert_allclose(sets[k][key], expected, rtol=1e-4, atol=1e-4, err_msg=key)


def test_the_regression_protocol():
    golden = np.load(GOLDEN / "regression.npz")
    rows = np.loadtxt(GOLDEN / "table.data")
    train, test = zip(*ahgp_protocol.splits(trainer.parse_flags(PROTOCOL.split())), strict=True)
    np.testing.assert_array_equal(train, rows[golden["train_rows"]])
    np.testing.assert_array_equal(test, rows[golden["test_rows"]])

    run(PROTOCOL)
    results = unpickled("exp/results/table33False_Adam_results.p")
    for name in ("rmse_ai", "nmll_ai", "nmll_ai_test"):
        np.testing.assert_allclose(results[name], golden[name], rtol=1e-4, atol=1e-4)
    assert "rmse_opt" not in results
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "flags, name",
    [("--test.is_no_mu false --train_iter 60", "Adam"), ("--opt_is_lbfgs", "lbfgs")],
)
def test_the_baseline_and_the_warm_start_raise_the_likelihood(flags, name):
    run(f"{PROTOCOL} --add_noise --mll_opt --warm_start --lr_warmstart 0.1 {flags}")
    results = unpickled(f"exp/results/table33True_{name}_results.p")
    assert (results["nmll_opt_train"] < results["nmll_ai"]).all()
    assert (results["nmll_warm_train"] < results["nmll_ai"]).all()


def test_a_config_file_serves_a_network_of_other_sizes():
    run(f"{PROTOCOL} --test_model {regression.NETWORK}")
    assert len(unpickled("exp/results/table33False_Adam_results.p")["rmse_ai"]) == 2


@pytest.fixture
def stored(monkeypatch):
    """A folder in upstream's layout, whose pickles name a package that is not installed."""
    module = types.ModuleType("easydict")
    module.EasyDict = type("EasyDict", (dict,), {"__module__": "easydict"})
    folder = Path("data/tiny_synthetic")
    folder.mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "easydict", module)
        for split, seed in SEEDS.items():
            for k, one in enumerate(ahgp.generate(seed, 3, (2, 5), 9)):
                content = {key: np.atleast_1d(value.double().numpy()) for key, value in as_upstreams(one).items()}
                content |= {"nmll_opt_sm": content["nmll"], "nmll_opt_sm_test": content["nmll_test"]}
                content["sm_params_orig"] = module.EasyDict(var=torch.ones(2))
                content["sm_params_orig"].var = torch.ones(2)
                (folder / f"synthetic_{split}_{k:07d}.p").write_bytes(pickle.dumps(content, protocol=2 + k))


def test_upstreams_training_command(stored, capsys):
    summary = run(CONFIG)
    out = capsys.readouterr().out
    assert summary["steps"] == 12
    for words in ("Loss @ epoch 0001 iteration 00000002 = ", "LR = 3.33e-03", "NMLL_test_orig"):
        assert words in out
    assert "_opt" not in out
    assert [row["epoch"] for row in table("out/metrics.csv")] == ["0", "2", "5", "6"]

    epochs = {path.name: load(path.name)["step"] for path in Path("out").glob("*.pth")}
    assert epochs == {
        "model_snapshot_final.pth": 6,
        "model_snapshot_0000004.pth": 4,
        "model_snapshot_best.pth": summary["best_step"] // 2,
    }
    stats = unpickled("out/train_stats.p")
    assert sorted(map(len, stats.values())) == [1] * 5 + [4] * 7 + [12] * 6
    assert stats["best_val_loss"] == [summary["valid"]["nmll"]]

    for flags in ("-v", "-v --resume_model None"):  # upstream's configs spell it so
        run(f"{CONFIG} {flags}")
        assert f"Avg. Validation Loss = {summary['valid']['nmll']:.4f}" in capsys.readouterr().out


def test_a_snapshot_is_continued_exactly_in_a_new_folder(stored):
    run(CONFIG)
    Path("out").rename("first")
    expected = torch.load("first/checkpoint.pt")
    for name in ("0000004", "best"):
        run(f"{CONFIG} --is_resume --resume_model first/model_snapshot_{name}.pth")
        assert same_weights(load("checkpoint.pt")["model"], expected["model"])
        assert unpickled("out/train_stats.p") == unpickled("first/train_stats.p")
        Path("out").rename(name)


def test_pretraining_takes_the_weights_that_match(stored, capsys):
    flags = f"{CONFIG} --model GpSMDoubleAtt --is_resume --resume_model {SNAPSHOT} --lr 0"
    run(flags, 2)
    assert "another kind of model" in capsys.readouterr().err
    run(f"{flags} --pretrain")
    assert "skipped: filter_mu.0" in capsys.readouterr().out
    weights = load()["model"]
    for name, tensor in torch.load(SNAPSHOT)["model"].items():
        assert torch.equal(weights[name], tensor)


def test_without_the_folder_the_sets_are_generated(capsys):
    assert run(f"{CONFIG} --num_sets 4 --max_epoch 1")["steps"] == 2
    assert "generated" in capsys.readouterr().err
    run(f"{CONFIG} --data_path absent --restart", 2)
    assert "absent has no files named like" in capsys.readouterr().err
