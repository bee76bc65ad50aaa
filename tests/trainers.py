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
    exact: str | None  # flags without dropout or batch statistics, if there are any, and with a tiny last batch
    higher_is_better: bool = False
    data: str = "--train_data train.csv --test_data test.csv"
    apply: str = "--predict test.csv"

    @property
    def reads_files(self):
        return "--train_data" in self.data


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


def sentence_rows(seed):
    random, cues = np.random.default_rng(seed), {"ja": "great", "nein": "awful", "也许": "middling"}
    filler, rows = ["so", "the", "film", "was", "a", "bit", "yes", "indeed"], ["id,text,label"]
    for n, label in enumerate(random.choice(list(cues), 200)):
        rows.append(f"r{n},{' '.join(random.permutation([cues[label], *random.choice(filler, 2 + n % 6)]))},{label}")
    return rows


def molecule_rows(seed):
    random, rows = np.random.default_rng(seed), ["id,smiles,y"]
    groups = ["C", "CC", "O", "N", "C(C)", "C(=O)", "C=C"]
    ends = ["C", "C", "F", "c1ccccc1", "C1CC1", "C1CCC1", "C1CCCC1", "c1ccsc1", "C1CC1C1CC1"]
    for n in range(150):
        smiles = "C" + "".join(random.choice(groups, random.integers(1, 5))) + random.choice(ends)
        rows.append(f"m{n},{smiles},{smiles.count('C') / 2 - smiles.count('O') + random.normal(0, 0.1):.2f}")
    return rows


def regression_rows(seed):
    x, z, noise = np.random.default_rng(seed).random((3, 100)).round(3)
    return ["id,x,z,y", *(f"r{n},{x[n]},{z[n]},{np.sin(5 * x[n]) + noise[n] / 5:.3f}" for n in range(100))]


TRAINERS = [
    Trainer(
        "train_autoencoder",
        rating_rows,
        small="--hidden_layers 16,8 --batch_size 3 --num_epochs 5",
        epochs="--num_epochs",
        fixed_schedule="--lr_schedule halving",
        other_setting="--lr 0.01",
        diverging="--optimizer momentum --lr 1e9",
        metric="rmse",
        exact="--batch_size 29 --drop_prob 0 --hide_prob 0 --aug_step 1 --normalise false --optimizer momentum",
    ),
    Trainer(
        "train_ads_mlp",
        click_rows,
        small="--hidden 16-8 --batchSize 32 --epochSize 320 --maxEpoch 5 --learnRateDecay 0.1 --prune_to 0.5",
        epochs="--maxEpoch",
        fixed_schedule="--prune_to 0",
        other_setting="--rateOfLearning 0.03",
        diverging="--optimizer sgd --rateOfLearning 1e9",
        metric="logloss",
        exact="--batchSize 359 --epochSize 718 --optimizer sgd",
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
        exact="--train_batch_size 179 --hidden_norm false --ignore ad,price",  # one field has no pair to normalise
    ),
    Trainer(
        "train_textnas",
        sentence_rows,
        small="--child_num_layers 5 --child_out_filters 8 --batch_size 20 --num_epochs 5 --child_lr_T_0 2 --patience 0",
        epochs="--num_epochs",
        fixed_schedule="",
        other_setting="--child_lr_max 0.01",
        diverging="--child_lr_max 1e30",
        metric="accuracy",
        exact=None,
        higher_is_better=True,
    ),
    Trainer(
        "train_graph",
        molecule_rows,
        small="--hidden_dim 8 --num_layer 2 --dropout 0.1 --batch_size 14 --max_epoch 5 --keep best",
        epochs="--max_epoch",
        fixed_schedule="--lr_schedule steps",
        other_setting="--lr 0.01",
        diverging="--optimizer SGD --loss MSE --lr 1e12",
        metric="mae",
        exact="--dropout 0 --optimizer SGD --lr 0.02 --valid_data test.csv --batch_size 149",
    ),
    Trainer(
        "train_gp",
        regression_rows,
        small="--att1_hidden_dim 8 --num_attentions1 1 --block_dropout 0.1 --generator upstream --shuffle "
        "--num_sets 19 --batch_size 2 --subsample_size 4 --sample_size 1 --max_epoch 5",
        epochs="--max_epoch",
        fixed_schedule="--lr_schedule constant",
        other_setting="--lr 0.01",
        diverging="--lr 1e30",
        metric="nmll",
        exact="--block_dropout 0 --epsilon 0.5 --optimizer SGD --batch_size 6",
        data="--preset tuned",
        apply="--fit train.csv --predict test.csv",
    ),
]
AUTOENCODER, MLP, AUTOFIS, TEXTNAS, GRAPH, GP = TRAINERS

# Flags under which a step takes another path, and how often a step may wait for a GPU.
STEPS = [
    (AUTOENCODER, ""),
    (AUTOENCODER, "--rating_column none"),
    (AUTOENCODER, "--preset paper --lr 0.001 --batch_size 4 --hidden_layers 8,4"),
    (MLP, ""),
    (MLP, "--stack"),
    (MLP, "--model_type sparse_mlp --optimizer sgd --sparse_dim 4"),
    (AUTOFIS, ""),
    (AUTOFIS, "--dense_adam"),
    (TEXTNAS, ""),
    (TEXTNAS, "--preset upstream --child_out_filters 8 --batch_size 20"),
    (GRAPH, ""),
    (GRAPH, "--preset paper --hidden_dim 8 --batch_size 14"),
    (GP, "--subsample_size 4"),
]
WAITS = {"train_gp": 1}  # for the step's one factorisation, to see whether it must be done again with jitter
