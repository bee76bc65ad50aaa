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
    fixed_schedule: str | None  # flags under which a longer run starts like a shorter one, if there are any
    other_setting: str  # changes the result, but not the shapes
    diverging: str
    metric: str
    higher_is_better: bool = False


def rating_rows(seed):
    random = np.random.default_rng(seed)
    liking = random.normal(size=(40, 2)) @ random.normal(size=(2, 30))
    pairs = random.permutation(np.argwhere(random.random(liking.shape) < 0.5))
    return ["user,item,rating", *(f"u{u},i{i},{np.clip(round(3 + liking[u, i]), 1, 5)}" for u, i in pairs)]


def click_rows(seed):
    random = np.random.default_rng(seed)
    site, ad, price = random.integers(0, 6, 400), random.integers(0, 40, 400), random.lognormal(size=400).round(2)
    click = random.logistic(size=400) < site - 3 + (site + ad) % 2 - np.log(price + 0.1)
    return ["id,click,site,ad,price", *(f"r{n},{click[n]:d},s{site[n]},a{ad[n]},{price[n]}" for n in range(400))]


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
    Trainer(
        "train_ads_mlp",
        click_rows,
        small="--hidden 16-8 --batchSize 32 --epochSize 320 --maxEpoch 5 --learnRateDecay 0.1 --prune_to 0.5",
        epochs="--maxEpoch",
        fixed_schedule="--prune_to 0",
        other_setting="--rateOfLearning 0.01",
        diverging="--optimizer sgd --rateOfLearning 1e9",
        metric="logloss",
    ),
    Trainer(
        "train_autofis",
        click_rows,
        small="--width 8 --hidden_norm --train_batch_size 72 --epochs 4 --validations 0 --threshold 0.6",
        epochs="--epochs",
        fixed_schedule=None,
        other_setting="--learning_rate 0.01",
        diverging="--learning_rate 1e30",
        metric="logloss",
    ),
]
