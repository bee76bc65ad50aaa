"""TextNAS against upstream's numbers, which come from padded arrays."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import train_textnas as trainer
from common.errors import InputError
from tests import helpers
from tests.helpers import DEVICES, load, runner, table, write

pytestmark = pytest.mark.usefixtures("in_empty_folder")
run = runner(trainer)
GOLDEN = helpers.GOLDEN / "textnas"
NETWORK = dict(np.load(GOLDEN / "network.npz"))
DATA = dict(np.load(GOLDEN / "data.npz"))
UPSTREAM = f"--data_path {GOLDEN}/data --child_fixed_arc {GOLDEN}/model_arc.json --child_out_filters 8"
UPSTREAM += " --max_input_length 6 --batch_size=8"


def architecture(path=GOLDEN / "arc.json", flags=""):
    args = trainer.parse_flags(["--child_fixed_arc", str(path), *flags.split()])
    return trainer.choose_architecture(args)


def golden_json(name):
    return json.loads((GOLDEN / name).read_text())


def build(words, layers, flags):
    """Without dropout."""
    args = trainer.parse_flags(f"{UPSTREAM} {flags}".split())
    vars(args).update({name: 1.0 for name in vars(args) if name.endswith("_keep_prob")})
    return trainer.TextNAS(args, words, 5, layers)


def network(dtype=torch.float64, flags=""):
    model = build(20, architecture(), f"--embedding_size 6 --max_input_length 9 {flags}")
    keys = [key for key in NETWORK if key.startswith("w/")]
    weights = {key.removeprefix("w/"): torch.tensor(NETWORK[key]) for key in keys}
    assert list(model.state_dict()) == list(weights)  # the order numbers the optimizer's state
    model.load_state_dict(weights)
    return model.to(dtype)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-10), (torch.float32, 1e-5)])
def test_a_training_pass(dtype, tolerance, where, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # as the script does
    model = network(dtype).to(where)
    logits = model(torch.tensor(NETWORK["ids"]).to(where))
    labels = torch.tensor(NETWORK["labels"]).to(where)
    loss = trainer.compute_loss(logits, labels) / len(labels)
    loss.backward()
    found = {"train_logits": logits, "train_loss": loss, "grad_norm": trainer.clip_each(model.parameters(), 1e9)}
    found |= {f"grad/{name}": p.grad for name, p in model.named_parameters()}
    found |= {f"after/{name}": buffer for name, buffer in model.named_buffers()}
    gradients_and_buffers = [key for key in NETWORK if key.startswith(("grad", "after/"))]
    for name in ["train_logits", "train_loss", *gradients_and_buffers]:
        value = torch.as_tensor(found[name], dtype=torch.float64).detach().cpu()
        np.testing.assert_allclose(value, NETWORK[name], rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    "key, flags",
    [
        ("eval_logits", ""),
        ("eval_logits_max", "--output_type max"),
        ("eval_logits_L12", "--max_input_length 12"),
        ("train_logits_L12", "--max_input_length 12"),
        ("train_logits_nomask", "--is_mask false"),
    ],
)
def test_other_settings(key, flags):
    model = network(flags=flags).train(key.startswith("train"))
    logits = model(torch.tensor(NETWORK["ids"]))
    np.testing.assert_allclose(logits.detach(), NETWORK[key], rtol=0, atol=1e-10)


@pytest.mark.parametrize("parts", [2, 3, 100])
def test_a_batch_split_as_by_data_parallel_gives_the_same(parts):
    model = network().eval()
    ids = torch.tensor(NETWORK["ids"])
    logits = [model(part) for part in ids.chunk(parts)]
    torch.testing.assert_close(torch.cat(logits), model(ids))


@pytest.mark.parametrize("key, flags", [("lr_default", ""), ("lr_short", "--child_lr_T_0 3 --child_lr_min 5e-6")])
def test_the_schedule(key, flags):
    args = trainer.parse_flags(f"{UPSTREAM} {flags}".split())
    rates = [trainer.learning_rate(args, epoch) for epoch in range(41)]
    assert rates == pytest.approx(NETWORK[key], abs=1e-9)


def test_each_gradient_is_clipped_by_itself():
    large = torch.nn.Parameter(torch.zeros(2))
    small = torch.nn.Parameter(torch.zeros(2))
    large.grad = torch.tensor([6.0, 8])
    small.grad = torch.tensor([0.0, 1])
    assert trainer.clip_each([large, small], 5) == pytest.approx(101**0.5)
    assert large.grad.tolist() == pytest.approx([3, 4])
    assert small.grad.tolist() == [0, 1]


def test_every_form_of_architecture_file_gives_the_same():
    masks = golden_json("arc.json")
    floats = {key: list(map(float, masks[key])) for key in reversed(masks)}
    shifted = {}  # as when NNI had built another model before
    for key, value in golden_json("arc_names.json").items():
        kind, number = key.split("Choice")
        shifted[f"{kind}Choice{int(number) + 70}"] = str(value) if kind == "Layer" else value
    paths = [GOLDEN / "arc_names.json", GOLDEN / "arc_indices.json"]
    paths.append(write("floats.json", [json.dumps(floats)]))
    paths.append(write("shifted.json", [json.dumps(shifted)]))
    expected = architecture()
    assert expected[5] == (4, 4, [0, 2, 3])
    for path in paths:
        assert architecture(path) == expected


def test_architectures_are_plain_values():
    """Their repr is a stored run's fingerprint, and checkpoints hold them."""
    start = "[(5, -1, []), (7, 0, []), (3, 0, []), (6, 2, [1, 2])]"
    assert repr(trainer.PUBLISHED[:4]) == start
    assert repr(architecture()[5]) == "(4, 4, [0, 2, 3])"


def test_indices_that_fit_either_window_follow_the_flag():
    keys = [f"LayerChoice{number}" for number in (1, 3, 6)]
    keys += [f"InputChoice{number}" for number in (2, 4, 5, 7)]
    path = write("zeros.json", [json.dumps(dict.fromkeys(keys, 0))])
    assert architecture(path)[2] == (0, 1, [0])
    assert architecture(path, "--multi_path true")[2] == (0, 0, [0])


@pytest.mark.parametrize(
    "change, flags, message",
    [
        ({}, "--multi_path false", "InputChoice5"),
        ({}, "--child_num_layers 24", "has 10"),
        ({"LayerChoice3": [0, 1]}, "", "LayerChoice3"),
        ({"InputChoice7": "layer_2"}, "", "InputChoice7"),
        ({"LayerChoice30": 1}, "", "InputChoice29"),
    ],
)
def test_a_contradiction_names_its_key(change, flags, message):
    path = write("arc.json", [json.dumps(golden_json("arc.json") | change)])
    with pytest.raises(InputError, match=message):
        architecture(path, flags)


def test_the_built_in_network_is_the_published_file(real_data):
    assert architecture(real_data / "textnas/final_arc.json") == trainer.PUBLISHED


@pytest.mark.parametrize("variant, flags", [("fine", ""), ("binary", "--is_binary y"), ("min3", "--min_count 3")])
def test_examples_and_vocabulary(variant, flags):
    data = trainer.load_data(trainer.parse_flags(f"{UPSTREAM} {flags}".split()), None, {})
    assert data.encoders["vocabulary"] == DATA[f"{variant}/vocab"].tolist()
    for name, part in (("train", data.train), ("test", data.test)):
        ids = part.batch(np.arange(len(part)), "cpu")["ids"][..., 0]
        padded = F.pad(ids, (0, 6 - ids.shape[1]))
        assert padded.tolist() == DATA[f"{variant}/{name}_ids"].tolist()
        assert part.labels.tolist() == DATA[f"{variant}/{name}_labels"].tolist()


def probabilities(row):
    return [float(row[f"p_{label}"]) for label in range(5)]


def test_upstreams_checkpoint_predicts_the_same(capsys):
    run(f"{UPSTREAM} --checkpoint {GOLDEN}/model.pth --predict {GOLDEN}/data/sst/trees/test.txt")
    found = [probabilities(row) for row in table()]
    np.testing.assert_allclose(found, torch.tensor(DATA["model_test_logits"]).softmax(1), atol=1e-5)
    assert re.search(r"^accuracy=0.33333 macro_f1=\S+ loss=1.4619 ", capsys.readouterr().out, re.MULTILINE)


def test_upstreams_checkpoint_is_continued_and_never_lost(capsys):
    Path("out").mkdir()
    shutil.copy(GOLDEN / "model.pth", "out")
    run(f"{UPSTREAM} --reset_output_dir true", 2)
    assert run(f"{UPSTREAM} --load_checkpoint true --num_epochs 3 --log_every 3")["steps"] == 12
    ours = load("model.pth")
    assert ours.keys() >= torch.load(GOLDEN / "model.pth").keys()
    assert ours["epoch"] == 3
    assert ours["optimizer_state_dict"]["state"][0]["step"] == 12
    out = capsys.readouterr().out
    assert "epoch=2     ch_step=9      loss=" in out
    assert "ch_step=12 test_accuracy=" in out

    # The prediction is that of the weights under upstream's key, on the ids of upstream's vocabulary.
    run(f"--checkpoint out/best_model.pth --predict {write('new.txt', ['a good film'])}")
    vocabulary = DATA["fine/vocab"].tolist()
    weights = load("best_model.pth")["child_model_state_dict"]
    words, width = weights["embedding.weight"].shape
    layers = architecture(GOLDEN / "model_arc.json")
    model = build(words, layers, f"--embedding_size {width}")
    model.load_state_dict(weights)
    ids = torch.tensor([[vocabulary.index(word) for word in ("a", "good", "film")]])
    expected = model.eval()(ids)[0].softmax(0)
    (row,) = table()
    assert probabilities(row) == pytest.approx(expected.tolist(), abs=1e-6)
    assert row["prediction"] == str(int(expected.argmax()))
