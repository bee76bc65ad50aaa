"""Edits that researchers make to a copied script. Each takes effect, or fails loudly."""

import importlib.util
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from common.run import Run
from tests.helpers import column, load, quick, runner, said, same_weights, table, write
from tests.launch import ROOT, Job
from tests.trainers import TRAINERS, click_rows, molecule_rows, rating_rows, sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")
MINIMAL = "examples/train_minimal.py"
SWITCHED_OFF = "is switched off"


@pytest.fixture
def edited(monkeypatch):
    """Imports a copy of a script, in which each old text has been replaced by the new one that follows it."""

    def edit(script, *texts):
        source = (ROOT / script).read_text()
        for old, new in zip(texts[::2], texts[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        path = Path(write(f"copy/{Path(script).name}", [source])).absolute()
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        monkeypatch.setattr(sys, "path", list(sys.path))
        exec(compile(source, path, "exec"), vars(module))
        return module

    return edit


# ---------------------------------------------------------------------------------------------------------- metrics

RMSE = '{"rmse": (predictions - rows[:, -1]).square().mean().sqrt().item()}'
R2 = '{"rmse": 1 - ((predictions - rows[:, -1]).square().mean() / rows[:, -1].var()).item()}'


def assert_keeps_the_highest(summary, metric):
    scores = column(f"valid_{metric}", "out/metrics.csv")
    assert summary["valid"][metric] == pytest.approx(max(scores)) != min(scores)


def test_r2_as_the_metric(edited, capsys):
    assert_keeps_the_highest(runner(edited(MINIMAL, RMSE, R2, "rmse", "r2"))("--epochs 4"), "r2")
    assert "no better than" not in said(capsys)


def test_a_metric_of_ones_own_needs_its_direction(edited, capsys):
    runner(edited(MINIMAL, RMSE, R2, "rmse", "fit"))("--epochs 4", 2)
    assert "higher_is_better=True" in said(capsys)
    run = runner(edited(MINIMAL, RMSE, R2, 'valid, "rmse")', 'valid, "rmse", higher_is_better=True)', "rmse", "fit"))
    assert_keeps_the_highest(run("--epochs 4"), "fit")
    run("--epochs 4")  # which only reports
    assert "no better than" not in said(capsys)


def test_a_misspelt_metric_is_named(edited, capsys):
    runner(edited(MINIMAL, 'keep_if_best(valid, "rmse")', 'keep_if_best(valid, "mse")'))("--epochs 1", 2)
    assert "no mse, only rmse" in said(capsys)


def test_a_run_needs_no_baseline(edited, capsys):
    script = edited(MINIMAL, ", baseline_valid=baselines[0], baseline_test=baselines[1]", "")
    assert runner(script)("--epochs 1")["baseline"] == {}
    assert "what --predict gives" in said(capsys)


# ------------------------------------------------------------------------------------------------------------ loops

WITH_LOADER = [
    "        order = Shuffled(len(train_rows), args.batch_size, args.seed)\n",
    """        class Noisy(torch.utils.data.TensorDataset):
            def __getitem__(self, row):
                return self.tensors[0][row] + 0.01 * torch.randn(())

        loader = torch.utils.data.DataLoader(Noisy(train_rows), args.batch_size, shuffle=True, OPTIONS)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.epochs * len(loader))
""",
    "order.per_epoch",
    "len(loader)",
    "train_rows[to_device(rows, train_rows.device)], run.hardware)",
    "rows, run.hardware)\n                scheduler.step()",
]
GIVING_THE_SCHEDULER = ["[optimizer]", "[optimizer, scheduler]"]


@pytest.mark.parametrize("options", ["", "generator=torch.Generator()", "num_workers=1"])
def test_a_data_loader_and_a_scheduler_resume_exactly(edited, options):
    run = runner(edited(MINIMAL, *WITH_LOADER, *GIVING_THE_SCHEDULER, "OPTIONS", options, "(order)", "(loader)"))
    flags = "--epochs 3 --batch_size 500"
    assert run(flags)["steps"] == 27
    expected = load("checkpoint.pt")["model"]
    run(f"{flags} --restart --stop_after_steps 4", 75)
    run(f"{flags} --stop_after_steps 5", 75)  # at the end of an epoch
    run(f"{flags} --stop_after_steps 12", 75)
    run(flags)
    assert same_weights(load("checkpoint.pt")["model"], expected)


def test_a_scheduler_that_would_not_be_saved_is_refused(edited, capsys):
    runner(edited(MINIMAL, *WITH_LOADER, "OPTIONS", "", "(order)", "(loader)"))("--epochs 1", 2)
    assert "[optimizer, scheduler]" in said(capsys)


def test_a_loop_of_ones_own_that_repeats_batches_after_a_resume_is_refused(edited, capsys):
    source = (ROOT / MINIMAL).read_text()
    loop = source[source.index("            for rows in run.batches") : source.index("            valid = evaluate")]
    manual = """            for rows in train_rows.split(args.batch_size):
                run.stop_if_asked()
                run.save_if_due()
                with run.timed(len(rows)):
                    train_step(model, optimizer, rows, run.hardware)
                run.step += 1
"""
    run = runner(edited(MINIMAL, loop, manual))
    assert run("--epochs 2")["steps"] == 142
    run("--epochs 2 --restart --stop_after_steps 100", 75)
    run("--epochs 2", 2)
    assert "run.batches(loader)" in said(capsys)
    assert load("checkpoint.pt")["step"] == 100


def test_ending_early_leaves_the_autoencoder_its_share(edited):
    script = edited(
        "train_autoencoder.py", "    run.record(row)\n", "    run.record(row)\n    if epoch == 8: run.end_early()\n"
    )
    summary = runner(script)("")
    assert len(table("out/metrics.csv")) == 9
    assert summary["partner_share"] < 1 and summary["test"]["rmse"] < summary["partner"]["test"]["rmse"] - 0.03


# ------------------------------------------------------------------------------------------------------ click models


@pytest.mark.parametrize("script", ["train_ads_mlp.py", "train_autofis.py"])
def test_dense_and_sparse_gradients_train_alike(edited, script):
    weights = []
    for sparse in ("True", "False"):
        quick(edited(script, "sparse=sparse)", f"sparse={sparse})"))(
            f"--train_data {write('a.csv', click_rows(0))} --blend false --restart"
        )
        weights.append(load()["model"])
    for name, expected in weights[0].items():
        np.testing.assert_allclose(weights[1][name], expected, atol=1e-4, err_msg=name)


def test_other_embeddings_take_effect_under_default_flags(edited):
    answers = []
    for texts in ([], ["embedded.flatten(1))", "F.normalize(embedded, dim=2).flatten(1))"]):
        summary = quick(edited("train_ads_mlp.py", *texts))(f"--train_data {write('a.csv', click_rows(0))} --restart")
        answers.append(summary["network"]["valid"]["logloss"])
    assert abs(answers[0] - answers[1]) > 1e-3


# ------------------------------------------------------------------------------------------------------- autoencoder

VARIATIONAL = [
    "        self.decode_w = nn.ParameterList()\n",
    "        self.to_latent = nn.Linear(hidden_layers[-1], 2 * hidden_layers[-1])\n"
    "        self.decode_w = nn.ParameterList()\n",
    "        h = dropout(h, self.drop_prob, self.training)\n",
    """        h, logvar = self.to_latent(h).chunk(2, 1)
        self.kl = 0.5 * (logvar.exp() + h**2 - 1 - logvar).sum(1)
        if self.training:
            h = h + torch.randn_like(h) * (0.5 * logvar).exp()
""",
    "    update(model, optimizer, loss)\n    return everything",
    "    update(model, optimizer, loss + 0.2 * model.kl.sum() / len(targets))\n    return everything",
]
INPUT_DROPOUT = [
    "wide_linear(x, self.encode_w[0])",
    "wide_linear(F.dropout(F.normalize(x), 0.5, self.training), self.encode_w[0])",
]
MIXING_OUTPUTS = [
    "return self.output(h, bias, at)",
    "y = self.output(h, bias, at)\n        return y + y.roll(1, -1) / 10",
]


@pytest.mark.parametrize("flags", ["", "--valid_fraction 0"])
def test_a_variational_autoencoder_trains_to_its_last_epoch(edited, flags, capsys):
    flags += f" --train_data {write('a.csv', rating_rows(0))} --rating_column none --num_epochs 10 --batch_size 10"
    assert runner(edited("train_autoencoder.py", *VARIATIONAL))(flags)["steps"] == 40
    assert SWITCHED_OFF not in said(capsys)


@pytest.mark.parametrize("texts", [INPUT_DROPOUT, MIXING_OUTPUTS], ids=["input dropout", "mixing outputs"])
def test_an_edit_that_needs_dense_batches_gets_them(edited, texts, capsys):
    run = quick(edited("train_autoencoder.py", *texts))
    answers = []
    for sparse in ("true", "false"):
        run(f"--train_data {write('a.csv', rating_rows(0))} --sparse {sparse} --restart --predict a.csv")
        assert (f"--sparse {SWITCHED_OFF}" in said(capsys)) == (sparse == "true")
        answers.append(column())
        run("--recommend 3")
        answers.append(column(path="out/recommendations.csv"))
        capsys.readouterr()
    assert answers[:2] == answers[2:]


# ------------------------------------------------------------------------------------------------------------ graphs

TWO_LAYER_FILTER = [
    "class GraphNet(nn.Module):",
    """class TwoLayers(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.second = nn.Linear(outputs, outputs)

    def forward(self, x):
        return self.second(super().forward(x).relu())


class GraphNet(nn.Module):""",
    "LargeLinear(self.count_messages()",
    "TwoLayers(self.count_messages()",
]
ATTENTION_READOUT = [
    "    def build_readout(self, width: int) -> None:\n        if",
    "    def build_readout(self, width: int) -> None:\n        self.score = nn.Linear(width, 1)\n        if",
    "(h * counts).sum(1) / (10 * nodes).sqrt()",
    "(self.score(h).masked_fill(counts == 0, -math.inf).softmax(1) * h).sum(1)",
]
NODE_DROPOUT = ["F.dropout(x, self.args.dropout, self.training)", "F.dropout(x, 0.1, self.training)"]


def test_a_filter_of_two_layers_learns(edited):
    run = quick(edited("train_graph.py", *TWO_LAYER_FILTER))
    weights = []
    for _ in range(2):
        run(f"--train_data {write('a.csv', molecule_rows(0))} --wd 0 --stop_after_steps 1", 75)
        weights.append(load("checkpoint.pt")["model"]["filter.0.second.weight"])
    assert not weights[0].equal(weights[1])


@pytest.mark.parametrize("texts", [[], ATTENTION_READOUT, NODE_DROPOUT], ids=["unedited", "attention", "dropout"])
def test_twins_are_merged_only_if_that_changes_nothing(edited, texts, capsys):
    run = quick(edited("train_graph.py", *texts))
    answers = []
    for merge in ("false", "true"):
        flags = f"--features elements --blend false --restart --merge_twins {merge} --predict a.csv"
        run(f"--train_data {write('a.csv', molecule_rows(0)[:40])} {flags}")
        answers.append(column())
    assert (f"--merge_twins {SWITCHED_OFF}" in said(capsys)) == bool(texts)
    assert answers[1] == pytest.approx(answers[0], abs=1e-4)


# -------------------------------------------------------------------------------------------------------- any script

ZEROS = "        self.extra = nn.Linear(2, 2)\n        nn.init.zeros_(self.extra.weight)\n"


@pytest.mark.parametrize(
    "script, rows, line",
    [
        ("train_graph.py", molecule_rows, "        outer, hidden = self.filter_widths()\n"),
        ("train_textnas.py", sentence_rows, "        depth = len(architecture)\n"),
    ],
)
def test_a_layers_own_start_stays_and_an_unused_layer_is_named_once(edited, script, rows, line, capsys):
    quick(edited(script, line, ZEROS + line))(f"--train_data {write('a.csv', rows(0))} --stop_after_steps 3", 75)
    assert not load()["model"]["extra.weight"].any()
    assert said(capsys).count("got no gradient, so they do not learn: extra.weight, extra.bias\n") == 1


@pytest.mark.parametrize("trainer", TRAINERS, ids=lambda trainer: trainer.name)
def test_only_size_to_data_changes_a_setting_and_a_tuned_run_needs_nothing_of_upstream(trainer, monkeypatch):
    script = importlib.import_module(trainer.name)
    write("train.csv", trainer.rows(0))
    write("test.csv", trainer.rows(1))
    settled = {}
    entered = []
    enter = Run.__enter__
    size_to_data = getattr(script, "size_to_data", None)

    def watch(frame, event, _):
        if event == "call" and "/upstream/" in frame.f_code.co_filename:
            entered.append(frame.f_code.co_name)

    def entering(run):
        settled.update(vars(run.args))
        entered.append(run.args)
        sys.setprofile(watch)
        return enter(run)

    def settling(args, *facts):
        assert vars(args) == settled
        size_to_data(args, *facts)
        settled.update(vars(args))

    monkeypatch.setattr(Run, "__enter__", entering)
    monkeypatch.setattr(script, "size_to_data", settling, raising=False)
    try:
        quick(script)(trainer.data)
    finally:
        sys.setprofile(None)
    args, *called = entered
    assert vars(args) == settled and called == []
    of_upstream = ["model*", "best_model.pth", "net.dot", "train_stats.p", "config.yaml", "stage*"]
    assert [path for pattern in of_upstream for path in Path("out").glob(pattern)] == []


def test_predicting_with_edited_code_warns_but_a_notebooks_backup_is_no_edit():
    shutil.copytree(ROOT / "common", "common")
    script = Path(shutil.copy(ROOT / "train_ads_mlp.py", Path.cwd()))
    flags = ["--train_data", write("a.csv", click_rows(0)), "--maxEpoch=1", "--epochSize=64", "--output_dir=out"]
    Job(script, *flags, cwd=Path.cwd()).ends(0)
    write("common/.ipynb_checkpoints/run-checkpoint.py", ["old = 1"])
    assert not Job(script, *flags, "--predict=a.csv", cwd=Path.cwd()).ends(0).err
    script.write_text(script.read_text() + "# edited\n")
    assert "has been edited" in Job(script, "--output_dir=out", "--predict=a.csv", cwd=Path.cwd()).ends(0).err
