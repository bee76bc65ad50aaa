"""The GP trainer against upstream's numbers, files and commands."""

import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import train_gp as trainer
from tests import helpers
from tests.helpers import DEVICES, load, runner, table

pytestmark = pytest.mark.usefixtures("in_empty_folder")
run = runner(trainer)
GOLDEN = helpers.GOLDEN / "gp"
MODELS = {key: torch.tensor(value) for key, value in np.load(GOLDEN / "models.npz").items()}
CONFIG, SNAPSHOT = f"-c {GOLDEN}/config.yaml", GOLDEN / "model_snapshot_final.pth"
PROTOCOL = f"{CONFIG} -t --test_model {SNAPSHOT} --test.data_path {GOLDEN}"


def under(prefix):
    return {key.removeprefix(prefix): value for key, value in MODELS.items() if key.startswith(prefix)}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-9), (torch.float32, 2e-4)])
@pytest.mark.parametrize("kind", ["mu", "nomu"])
def test_kernels_posteriors_losses_and_gradients(kind, dtype, tolerance, where):
    model, found = trainer.model_of(under(f"{kind}/w/")).to(where, dtype), {}
    assert list(model.state_dict()) == list(under(f"{kind}/w/"))
    sets = [{key: value.to(where, dtype) for key, value in under(f"set{k}/").items()} for k in range(3)]
    for k, one in enumerate(sets):
        kernel = model.kernel(one["X"], one["f"])
        found |= {f"set{k}/{name}": value[0].T for name, value in kernel._asdict().items() if value is not None}
        found[f"set{k}/K"] = kernel.matrix(one["X"][None])[0]
        found[f"set{k}/post_mean"], found[f"set{k}/post_var"] = trainer.Posterior(kernel, one["X"], one["f"], 0.01)(
            one["X_2"]
        )
        tested = trainer.nmll(kernel, one["X_2"][None], one["f_2"][None], 0.01)
        found["nmll_test"] = torch.cat([found.get("nmll_test", tested[:0]), tested])
    learner = trainer.Learner(model, [], trainer.parse_flags(["--preset", "paper"]))
    stats = learner.step([one | {"nmll": torch.zeros(())} for one in sets], rate=0)
    unclipped = max(1, stats["grad_norm"] + 1e-6)
    found |= {
        f"grad/{name}": p.grad * unclipped for name, p in model.named_parameters() if f"{kind}/grad/{name}" in MODELS
    }
    assert stats["train_loss"] == pytest.approx(MODELS[f"{kind}/nmll"].mean().item(), rel=tolerance)
    assert stats["grad_norm"] == pytest.approx(MODELS[f"{kind}/grad_norm"].item(), rel=tolerance)
    for name, value in found.items():
        expected = MODELS[f"{kind}/{name}"]
        assert ((value.cpu().view_as(expected) - expected).abs() <= tolerance * expected.abs().clamp(min=1)).all(), name


def test_padded_columns_and_data_parallels_split_change_nothing():
    model, one = trainer.model_of(under("mu/w/")).eval(), {k: v.float() for k, v in under("set0/").items()}
    sets = [one | {"X": one["X"][:, :d], "X_2": one["X_2"][:, :d]} for d in (3, 1, 2)]
    ((_, batch),) = trainer.pieces(sets, torch.device("cpu"))
    inputs = [batch[key] for key in ("X", "f", "columns")]
    together = trainer.nmll(trainer.Kernel(**model(*inputs)), *inputs[:2], 0.01)
    alone = [trainer.nmll(model.kernel(s["X"], s["f"]), s["X"][None], s["f"][None], 0.01) for s in sets]
    torch.testing.assert_close(together, torch.cat(alone), rtol=1e-4, atol=1e-4)
    split = [model(*part)["var"] for part in zip(*(tensor.chunk(2) for tensor in inputs), strict=True)]
    torch.testing.assert_close(torch.cat(split), model(*inputs)["var"])


def test_the_attention_with_dropout_is_the_fused_one_when_nothing_drops():
    block, z = trainer.Block(8, 1e-9), torch.randn(3, 5, 8)
    torch.testing.assert_close(block.train()(z), block.eval()(z))


def test_the_default_model_has_the_published_size():
    with torch.device("meta"):
        assert (
            sum(p.numel() for p in trainer.build_model(trainer.parse_flags(["--preset", "paper"])).parameters())
            == 5_455_636
        )


def test_the_generator():
    golden = np.load(GOLDEN / "generator.npz")
    for k, one in enumerate(trainer.upstream_sets(5, 3, (2, 5), 9)):
        for key, value in one.items():
            np.testing.assert_allclose(value, golden[f"{k}/{key}"].squeeze(), rtol=1e-4, atol=1e-4, err_msg=key)


def test_the_regression_protocol():
    golden, rows = np.load(GOLDEN / "regression.npz"), np.loadtxt(GOLDEN / "table.data")
    for k, (train, test) in enumerate(trainer.protocol_splits(trainer.parse_flags(PROTOCOL.split()))):
        assert (train == rows[golden["train_rows"][k]]).all() and (test == rows[golden["test_rows"][k]]).all()
    run(PROTOCOL)
    results = pickle.loads(Path("exp/results/table33False_Adam_results.p").read_bytes())
    for name in ("rmse_ai", "nmll_ai", "nmll_ai_test"):
        np.testing.assert_allclose(results[name], golden[name], rtol=1e-4, atol=1e-4)
    assert "rmse_opt" not in results and not Path("out").exists()


@pytest.mark.parametrize(
    "flags, name", [("--test.is_no_mu false --train_iter 60", "Adam"), ("--opt_is_lbfgs", "lbfgs")]
)
def test_the_baseline_and_the_warm_start_raise_the_likelihood(flags, name):
    run(f"{PROTOCOL} --add_noise --mll_opt --warm_start --lr_warmstart 0.1 {flags}")
    results = pickle.loads(Path(f"exp/results/table33True_{name}_results.p").read_bytes())
    assert all((results[f"nmll_{method}_train"] < results["nmll_ai"]).all() for method in ("opt", "warm"))


@pytest.fixture
def stored(monkeypatch):
    """A folder in upstream's layout, whose pickles name a package that is not installed."""
    module = types.ModuleType("easydict")
    module.EasyDict = type("EasyDict", (dict,), {"__module__": "easydict"})
    Path("data/tiny_synthetic").mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "easydict", module)
        for split, seed in trainer.SEEDS.items():
            for k, one in enumerate(trainer.upstream_sets(seed, 3, (2, 5), 9)):
                content = {key: np.atleast_1d(value.double().numpy()) for key, value in one.items()}
                content |= {"nmll_opt_sm": content["nmll"], "nmll_opt_sm_test": content["nmll_test"]}
                content["sm_params_orig"] = module.EasyDict(var=torch.ones(2))
                content["sm_params_orig"].var = torch.ones(2)
                Path(f"data/tiny_synthetic/synthetic_{split}_{k:07d}.p").write_bytes(pickle.dumps(content, 2 + k))


def test_upstreams_training_command(stored, capsys):
    summary, out = run(CONFIG), capsys.readouterr().out
    assert summary["steps"] == 12 and "Loss @ epoch 0001 iteration 00000002 = " in out and "LR = 3.33e-03" in out
    assert "NMLL_test_orig" in out and "_opt" not in out
    assert [row["epoch"] for row in table("out/metrics.csv")] == ["0", "2", "5", "6"]
    assert {path.stem[15:]: load(path.name)["step"] for path in Path("out").glob("*.pth")} == {
        "final": 6, "0000004": 4, "best": summary["best_step"] // 2,
    }  # fmt: skip
    lengths = {name: len(values) for name, values in pickle.loads(Path("out/train_stats.p").read_bytes()).items()}
    assert sorted(lengths.values()) == [1] * 5 + [4] * 7 + [12] * 6
    run(f"{CONFIG} -v")
    assert f"Avg. Validation Loss = {summary['valid']['nmll']:.4f}" in capsys.readouterr().out


def test_pretraining_takes_the_weights_that_match(stored, capsys):
    flags = f"{CONFIG} --model GpSMDoubleAtt --is_resume --resume_model {SNAPSHOT} --lr 0"
    run(flags, 2)
    run(f"{flags} --pretrain")
    assert "skipped: filter_mu.0" in capsys.readouterr().out
    assert all(torch.equal(load()["model"][name], tensor) for name, tensor in torch.load(SNAPSHOT)["model"].items())


def test_without_the_folder_the_sets_are_generated(capsys):
    assert run(f"{CONFIG} --num_sets 4 --max_epoch 1")["steps"] == 2 and "generated" in capsys.readouterr().err
    run(f"{CONFIG} --data_path absent --restart", 2)
