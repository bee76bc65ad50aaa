"""Every model is an ordinary torch module: the edits that people make to a copied script take effect."""

import importlib
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.helpers import load, runner, same_weights, table, write
from tests.trainers import TRAINERS

pytestmark = pytest.mark.usefixtures("in_empty_folder")
STEPS = 6
MODEL_CLASSES = {
    "train_autoencoder": "Autoencoder",
    "train_ads_mlp": "AdsMLP",
    "train_autofis": "AutoFIS",
    "train_textnas": "TextNAS",
    "train_graph": "GraphNet",
    "train_gp": "KernelNet",
}
SHORTCUTS = {  # further settings under which a trainer takes another path through its step
    "train_autoencoder": [
        "--preset paper --lr 0.001 --onnx false",
        "--constrained --major user",
        "--rating_column none",
    ],
    "train_ads_mlp": ["--preset paper --prune_to 0"],
}
CASES = [(trainer, flags) for trainer in TRAINERS for flags in ["", *SHORTCUTS.get(trainer.name, [])]]


class Copy:
    """A trainer's script, to be edited and run."""

    def __init__(self, trainer, flags, monkeypatch):
        self.script = importlib.import_module(trainer.name)
        self.model_class = getattr(self.script, MODEL_CLASSES[trainer.name])
        self.flags = f"{trainer.data} {trainer.small} {flags} --silent"
        self.dense = " --sparse false" * (trainer.name == "train_autoencoder")  # for what needs all outputs
        self.apply = trainer.apply
        self.monkeypatch = monkeypatch
        write("train.csv", trainer.rows(0))
        write("test.csv", trainer.rows(1))

    def edit_model(self, edit):
        """Call `edit(model)` on every model that the script builds."""
        build = self.script.build_model

        def build_edited(*arguments, **options):
            model = build(*arguments, **options)
            edit(model)
            return model

        self.monkeypatch.setattr(self.script, "build_model", build_edited)

    def edit_forward(self, edit):
        """End `forward` with `edit(model, output)`."""
        forward = self.model_class.forward

        def edited(model, *inputs):
            output = forward(model, *inputs)
            if isinstance(output, dict):  # the GP's kernel, whose parameters must stay positive
                return output | {"var": edit(model, output["var"].log()).exp()}
            return edit(model, output)

        self.monkeypatch.setattr(self.model_class, "forward", edited)

    def train(self, steps=STEPS):
        """The weights after the first few steps of a new run."""
        runner(self.script)(f"{self.flags} --restart --stop_after_steps {steps}", 75)
        return load("checkpoint.pt")["model"]

    def finish(self):
        return runner(self.script)(self.flags)

    def predict(self, flags=""):
        runner(self.script)(f"{self.apply} --blend false --predictions_path p.csv --silent {flags}")
        return Path("p.csv").read_text()


def plain_loop(copy):
    copy.flags += copy.dense
    built = []
    calls = []
    build = copy.script.build_model

    def build_noted(*arguments, **speed_options):
        built.append(arguments)  # without those options, the model is a plain one
        return build(*arguments, **speed_options)

    copy.monkeypatch.setattr(copy.script, "build_model", build_noted)
    copy.edit_model(lambda model: model.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)))
    copy.train(steps=1)

    def loss_of(model):
        output = model(*calls[0])
        output = torch.cat(list(output.values())) if isinstance(output, dict) else output
        return (output - 0.5).square().mean()

    for kind, rate in ((torch.optim.SGD, 0.01), (torch.optim.AdamW, 0.003)):
        model = build(*built[0])
        start = {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.dim() > 1}
        optimizer = kind(model.parameters(), rate, weight_decay=0)
        losses = []
        for _ in range(30):
            loss = loss_of(model)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert [name for name, weight in start.items() if weight.equal(model.get_parameter(name))] == []
        assert sum(losses[-5:]) < sum(losses[:5])


def frozen_parameter(copy):
    frozen = set()

    def freeze(model):
        for name, weight in model.named_parameters():
            weight.requires_grad_(name not in frozen)

    copy.edit_model(freeze)
    early, late = copy.train(steps=1), copy.train()
    names = []
    copy.edit_model(lambda model: names.extend(name for name, _ in model.named_parameters() if name not in names))
    copy.train(steps=1)
    learning = {name for name in names if not early[name].equal(late[name])}
    for half in (names[::2], names[1::2]):
        frozen.clear()
        frozen.update(half)
        early, late = copy.train(steps=1), copy.train()
        moved = {name for name in names if not early[name].equal(late[name])}
        assert learning & frozen and moved and not moved & frozen


def added_layer(copy):
    cleared = []

    def add(model):
        model.extra = nn.Linear(1, 1)
        nn.init.ones_(model.extra.weight)
        nn.init.zeros_(model.extra.bias)
        model.extra.weight.register_hook(lambda _: cleared.append(model.extra.weight.grad is None))

    copy.edit_model(add)
    copy.edit_forward(lambda model, output: model.extra(output[..., None])[..., 0])
    assert copy.train()["extra.weight"].item() != 1
    assert sum(cleared) >= STEPS
    before = copy.predict()
    torch.save(load() | {"model": load()["model"] | {"extra.weight": torch.tensor([[0.5]])}}, "out/best.pt")
    assert copy.predict() != before


def added_dropout(copy):
    calls = Counter()

    def drop(model, output):
        purpose = "learning" if torch.is_grad_enabled() else "scoring"
        calls[purpose, "on" if model.extra.training else "off"] += 1
        return model.extra(output)

    copy.edit_model(lambda model: model.add_module("extra", nn.Dropout(0.5)))
    copy.edit_forward(drop)
    steps = copy.finish()["steps"]
    assert calls["learning", "on"] >= steps
    assert copy.predict("--seed 1") == copy.predict("--seed 2")
    assert calls["scoring", "off"] and not calls["scoring", "on"]


def edited_forward(copy):
    copy.flags += copy.dense
    weights = copy.train()
    predictions = copy.predict()
    copy.edit_forward(lambda _, output: output / 2 + output.mean(-1, keepdim=True) / 4)  # it needs all outputs
    assert copy.predict() != predictions
    assert not same_weights(copy.train(), weights)


def edited_loss(copy):
    weights = copy.train()
    compute_loss = copy.script.compute_loss
    calls = []
    copy.monkeypatch.setattr(copy.script, "compute_loss", lambda *given: calls.append(1) or -compute_loss(*given))
    assert not same_weights(copy.train(), weights)
    assert len(calls) >= STEPS


@pytest.mark.parametrize("trainer", TRAINERS, ids=lambda trainer: trainer.name)
def test_a_new_flag_reaches_the_model_and_the_step_and_a_new_figure_gets_a_column(trainer, monkeypatch):
    copy = Copy(trainer, "", monkeypatch)
    script = copy.script
    build_parser, build_model, train_step = script.build_parser, script.build_model, script.train_step
    given_to_models = []

    def with_flag():
        parser = build_parser()
        parser.group("model", affects="model")("--knob", type=float, default=0.0, help="New.")
        return parser

    def noting_flag(args, *others, **options):
        given_to_models.append(args.knob)
        return build_model(args, *others, **options)

    def with_figure(model, optimizer, batch, args, *others):
        result = train_step(model, optimizer, batch, args, *others)
        figures = result if isinstance(result, dict) else result[-1]
        figures["twice_the_knob"] = 2 * args.knob
        return result

    for name, edited in {"build_parser": with_flag, "build_model": noting_flag, "train_step": with_figure}.items():
        monkeypatch.setattr(script, name, edited)
    runner(script)(f"{copy.flags} --knob 1.5 --stop_after_steps 3", 75)
    copy.finish()  # neither the resume nor the prediction is given the flag
    copy.predict()
    assert set(given_to_models) == {1.5}
    assert {row["twice_the_knob"] for row in table("out/metrics.csv") if row["step"] != "0"} == {"3"}
    runner(script)(f"{trainer.apply} --knob 2", 2)


@pytest.mark.parametrize(
    "check",
    [plain_loop, frozen_parameter, added_layer, added_dropout, edited_forward, edited_loss],
    ids=lambda check: check.__name__,
)
@pytest.mark.parametrize("trainer, flags", CASES, ids=lambda value: getattr(value, "name", value))
def test_a_model_is_an_ordinary_module(trainer, flags, check, monkeypatch):
    check(Copy(trainer, flags, monkeypatch))
