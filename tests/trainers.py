"""What the contract suite needs to know about each trainer. A new trainer is one more entry in TRAINERS."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Trainer:
    name: str
    rows: Callable  # seed -> a header line and some hundred data lines, whose first cell identifies the row
    small: str  # flags for a run of about 50 steps, with dropout and several validations
    epochs: str  # the flag that sets the length
    fixed_schedule: str  # flags under which a longer run starts like a shorter one
    other_setting: str  # changes the result, but not the shapes
    diverging: str
    metric: str
    higher_is_better: bool = False


def rating_rows(seed):
    random = np.random.default_rng(seed)
    liking = random.normal(size=(40, 2)) @ random.normal(size=(2, 30))
    pairs = random.permutation(np.argwhere(random.random(liking.shape) < 0.5))
    return ["user,item,rating", *(f"u{u},i{i},{np.clip(round(3 + liking[u, i]), 1, 5)}" for u, i in pairs)]


TRAINERS = [
    Trainer(
        "train_autoencoder",
        rating_rows,
        small="--hidden_layers 16,8 --batch_size 3 --num_epochs 5 --onnx false",
        epochs="--num_epochs",
        fixed_schedule="--lr_schedule halving",
        other_setting="--lr 0.01",
        diverging="--optimizer momentum --lr 1e9",
        metric="rmse",
    ),
]
