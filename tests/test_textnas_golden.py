"""TextNAS against upstream's numbers, which come from padded arrays."""

import json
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
NETWORK, DATA = (dict(np.load(GOLDEN / name)) for name in ("network.npz", "data.npz"))
UPSTREAM = f"--data_path {GOLDEN}/data --child_fixed_arc {GOLDEN}/model_arc.json --child_out_filters 8"
UPSTREAM += " --max_input_length 6 --batch_size=8"


def architecture(path=GOLDEN / "arc.json", flags=""):
    return trainer.read_architecture(trainer.parse_flags(["--child_fixed_arc", str(path), *flags.split()]))


def network(dtype=torch.float64, **options):
    model = trainer.TextNAS(
        20, 5, architecture(), **{"embedding_size": 6, "channels": 8, "max_input_length": 9} | options
    )
    weights = {key[2:]: torch.tensor(value) for key, value in NETWORK.items() if key.startswith("w/")}
    assert list(model.state_dict()) == list(weights)  # the order numbers the optimizer's state
    model.load_state_dict(weights)
    return model.to(dtype)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-10), (torch.float32, 1e-5)])
def test_a_training_pass(dtype, tolerance, where):
    model = network(dtype).to(where)
    logits = model(torch.tensor(NETWORK["ids"]).to(where))
    (loss := F.cross_entropy(logits, torch.tensor(NETWORK["labels"]).to(where))).backward()
    found = {"train_logits": logits, "train_loss": loss, "grad_norm": trainer.clip_each(model.parameters(), 1e9)}
    found |= {f"grad/{name}": p.grad for name, p in model.named_parameters()}
    found |= {f"after/{name}": buffer for name, buffer in model.named_buffers()}
    for name in [key for key in NETWORK if key.startswith(("grad", "after/")) or key in ("train_logits", "train_loss")]:
        value = torch.as_tensor(found[name], dtype=torch.float64).detach().cpu()
        np.testing.assert_allclose(value, NETWORK[name], rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    "key, options",
    [
        ("eval_logits", {}),
        ("eval_logits_max", {"output_type": "max"}),
        ("eval_logits_L12", {"max_input_length": 12}),
        ("train_logits_L12", {"max_input_length": 12}),
        ("train_logits_nomask", {"is_mask": False}),
    ],
)
def test_other_settings(key, options):
    logits = network(**options).train(key.startswith("train"))(torch.tensor(NETWORK["ids"]))
    np.testing.assert_allclose(logits.detach(), NETWORK[key], rtol=0, atol=1e-10)


@pytest.mark.parametrize("parts", [2, 3, 100])
def test_a_batch_split_as_by_data_parallel_gives_the_same(parts):
    model, ids = network().eval(), torch.tensor(NETWORK["ids"])
    torch.testing.assert_close(torch.cat([model(part) for part in ids.chunk(parts)]), model(ids))


@pytest.mark.parametrize("key, flags", [("lr_default", ""), ("lr_short", "--child_lr_T_0 3 --child_lr_min 5e-6")])
def test_the_schedule(key, flags):
    args = trainer.parse_flags(f"{UPSTREAM} {flags}".split())
    assert [trainer.learning_rate(args, epoch) for epoch in range(41)] == pytest.approx(NETWORK[key], abs=1e-9)


def test_each_gradient_is_clipped_by_itself():
    large, small = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))
    large.grad, small.grad = torch.tensor([6.0, 8]), torch.tensor([0.0, 1])
    assert trainer.clip_each([large, small], 5) == pytest.approx(101**0.5)
    assert large.grad.tolist() + small.grad.tolist() == pytest.approx([3, 4, 0, 1])


def test_every_form_of_architecture_file_gives_the_same():
    masks, names = (json.loads((GOLDEN / name).read_text()) for name in ("arc.json", "arc_names.json"))
    floats = {key: [float(item) for item in value] for key, value in reversed(masks.items())}
    shifted = {key[:11] + str(int(key[11:]) + 70): str(v) if "Layer" in key else v for key, v in names.items()}
    paths = [GOLDEN / "arc_names.json", GOLDEN / "arc_indices.json"]
    paths += [write(f"{n}.json", [json.dumps(content)]) for n, content in enumerate([floats, shifted])]
    assert all(architecture(path) == architecture() for path in paths) and architecture()[5] == (4, 4, [0, 2, 3])


def test_indices_that_fit_either_window_follow_the_flag():
    keys = [
        "LayerChoice1",
        *(f"{k}Choice{3 * i + d}" for i in (1, 2) for k, d in (("Input", -1), ("Layer", 0), ("Input", 1))),
    ]
    path = write("zeros.json", [json.dumps(dict.fromkeys(keys, 0))])
    assert architecture(path)[2][1] == 1 and architecture(path, "--multi_path true")[2][1] == 0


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
    with pytest.raises(InputError, match=message):
        architecture(write("arc.json", [json.dumps(json.loads((GOLDEN / "arc.json").read_text()) | change)]), flags)


def test_the_built_in_network_is_the_published_file(real_data):
    assert architecture(real_data / "textnas/final_arc.json") == trainer.PUBLISHED


@pytest.mark.parametrize("variant, flags", [("fine", ""), ("binary", "--is_binary y"), ("min3", "--min_count 3")])
def test_examples_and_vocabulary(variant, flags):
    data = trainer.load_data(trainer.parse_flags(f"{UPSTREAM} {flags}".split()), {})
    assert data.encoder["vocabulary"] == DATA[f"{variant}/vocab"].tolist()
    for name, part in (("train", data.train), ("test", data.test)):
        ids = part.batch(np.arange(len(part)))[..., 0]
        assert F.pad(ids, (0, 6 - ids.shape[1])).tolist() == DATA[f"{variant}/{name}_ids"].tolist()
        assert part.labels.tolist() == DATA[f"{variant}/{name}_labels"].tolist()


def test_upstreams_checkpoint_predicts_the_same(capsys):
    run(f"{UPSTREAM} --checkpoint {GOLDEN}/model.pth --predict {GOLDEN}/data/sst/trees/test.txt")
    found = [[float(row[f"p_{label}"]) for label in range(5)] for row in table()]
    np.testing.assert_allclose(found, torch.tensor(DATA["model_test_logits"]).softmax(1), atol=1e-5)
    assert "accuracy=0.3333" in (out := capsys.readouterr().out) and "loss=1.4619" in out


def test_upstreams_checkpoint_is_continued_and_never_lost(capsys):
    Path("out").mkdir()
    shutil.copy(GOLDEN / "model.pth", "out")
    run(f"{UPSTREAM} --reset_output_dir true", 2)
    assert run(f"{UPSTREAM} --load_checkpoint true --num_epochs 3 --log_every 3")["steps"] == 12
    ours, theirs = load("model.pth"), torch.load(GOLDEN / "model.pth")
    assert ours.keys() >= theirs.keys() and (ours["epoch"], ours["optimizer_state_dict"]["state"][0]["step"]) == (3, 12)
    assert "epoch=2     ch_step=9      loss=" in (out := capsys.readouterr().out) and "ch_step=12 test_accuracy=" in out
    run(f"--checkpoint out/best_model.pth --predict {write('new.txt', ['a good film'])}")
    assert table()[0]["prediction"] in "01234"
