"""AHGP's ways of training: its flags and config files, its data sets, its log lines, statistics and snapshots."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import cli, folder, log
from common.errors import InputError
from common.hardware import to_device
from common.order import Shuffled
from common.regression.process import X_SCALE, Kernel, standardiser, variances_of
from common.regression.sets import (
    FUNCTIONS,
    IRRELEVANT_LENGTH,
    SEEDS,
    Data,
    DataSet,
    Sets,
    draw_function,
    evaluate,
    is_win,
)
from common.run import Run
from common.scores import Scores
from common.upstream import config, pickles, snapshots
from common.upstream.parser import UpstreamParser

Weights = dict[str, Tensor]

# ---------------------------------------------------------------------------------------------- flags and configs

HEADS = ["var", "mu", "weights"]
CONFIG_KEYS = {  # each is the flag of its last name
    "": "exp_name exp_dir seed use_gpu subsample_size sample_size is_val",
    "dataset.": "data_path",
    "model.": """input_dim num_attentions1 num_attentions2 att1_hidden_dim att2_hidden_dim hidden_dim_var hidden_dim_mu
        hidden_dim_weights num_layer_var num_layer_mu num_layer_weights dropout num_mix epsilon pretrained_model""",
    "train.": """optimizer lr wd momentum warmup_steps max_epoch batch_size shuffle display_iter valid_epoch
        snapshot_epoch is_resume pretrain resume_model""",
    "test.": """test_model file_name num_data repeat add_noise add_noise_level add_label mll_opt train_iter opt_is_lbfgs
        warm_start train_iter_warmstart lr_warmstart is_print is_save save_dir""",
}
DOTTED_KEYS = ["dataset.name", "test.data_path", "test.seed", "test.epsilon", "test.lr", "test.is_no_mu"]
CONFIG_FLAGS = {
    **config.by_last_name(CONFIG_KEYS),
    **{key: key for key in DOTTED_KEYS},  # whose last names are taken
    "model.name": "model",
    "gpus": "gpu_ids",
}
IDLE_KEYS = {  # these are accepted, and do nothing
    "": "runner is_debug",
    "dataset.": "loader_name epsilon output_dim",
    "model.": "is_no_mu output_dim att1_intermediate_dim att2_intermediate_dim lambda_KL is_param_dim_diff data_dim",
    "train.": "lr_decay lr_decay_steps num_pairs num_workers",
    "test.": "num_workers is_test_data_diff",
}


class Parser(UpstreamParser):
    """With upstream's flags, aliases and config file."""

    reporting_flags = ("snapshots", "display_iter", "is_resume", "config_file")

    def __init__(self, trainer: str, doc: str | None, presets: Mapping[str, Any]) -> None:
        super().__init__(trainer, doc, presets, snapshots.ALIASES)
        add = self.group("upstream's regression protocol", affects="nothing")
        add("-t", "--test", **cli.OFF, help="Only run the protocol, with the network that --fit would apply.")
        add(
            "--test.data_path",
            dest="test_data_path",
            default="data/regression_datasets",
            metavar="DIR",
            help="The folder that holds the tables.",
        )
        add("--file_name", default="housing", metavar="NAME", help="The table is the file NAME.data in that folder.")
        add("--num_data", type=cli.positive, default=2000, help="At most this many rows are used.")
        add("--repeat", type=cli.positive, default=10, help="The number of random splits. Each tests on a tenth.")
        add("--test.seed", dest="test_seed", type=cli.count, default=10, help="The seed of those splits.")
        add("--test.epsilon", dest="test_epsilon", type=cli.share, default=0.01, help="The noise variance.")
        add("--add_noise", **cli.OFF, help="Add a column of noise to the inputs.")
        add("--add_noise_level", type=cli.factor, default=0.01, help="The standard deviation of that column.")
        add("--add_label", **cli.OFF, help="Add the target to the inputs.")
        add("--mll_opt", **cli.OFF, help="Also fit a baseline kernel by marginal likelihood, from a random start.")
        add("--train_iter", type=cli.count, default=10, help="The number of steps that fit the baseline.")
        add("--test.lr", dest="test_lr", type=cli.factor, default=0.1, help="The learning rate of the baseline.")
        add("--test.is_no_mu", dest="test_is_no_mu", **cli.ON, help="Leave the cosines out of the baseline.")
        add("--opt_is_lbfgs", **cli.OFF, help="Fit the baseline and the warm start with L-BFGS, and not with Adam.")
        add("--warm_start", **cli.OFF, help="Also fit a kernel by marginal likelihood, starting from the network's.")
        add("--train_iter_warmstart", type=cli.count, default=10, help="The number of steps of the warm start.")
        add("--lr_warmstart", type=cli.factor, default=0.5, help="The learning rate of the warm start.")
        add("--is_print", **cli.ON, help="Log a line for each split.")
        add("--is_save", **cli.ON, help="Write the results as a pickle.")
        add("--save_dir", default="exp/results/regression", metavar="DIR", help="The folder for that pickle.")

        snapshots.add_flags(self)
        add = self.group(snapshots.OTHER_FLAGS, affects="nothing")
        add("-v", "--val", **cli.OFF, help="Only score --resume_model, or the network of --fit, on the dev sets.")
        add("--exp_name", default="train", metavar="NAME", help="The last part of the run folder's name.")
        add("--pretrain", **cli.OFF, help="With --is_resume, start a new run from the weights whose names match.")
        add("--pretrained_model", metavar="FILE", help="The model that --fit applies, unless --checkpoint is given.")
        add("--display_iter", type=cli.count, default=1, help="Log a batch's loss every N steps. 0 means never.")
        add(
            "--sample_size", type=cli.positive, default=32, help="The number of batches in train_stats.p's last sample."
        )
        add("-opt", **cli.OFF, help="This is accepted, but does nothing.")
        add = self.group(snapshots.OTHER_FLAGS)
        add("--is_val", **cli.ON, help="Compare with the stored optimised kernels, where the pickles have them.")
        add("--input_dim", type=int, choices=[1], default=1, help="The number of values in a cell, which must be 1.")
        for head in HEADS:
            add(f"--num_layer_{head}", type=cli.positive, help=f"If given, it is the length of --hidden_dim_{head}.")

    def resolve(self, argv: Sequence[str] | None) -> Namespace:
        """The flags over the config file and the preset. `args.applies` says whether they only apply a network."""
        args = self.parse(argv)
        args.applies = args.fit or args.test or args.val
        if args.config_file:
            config.apply(self, args, _read_config(args), CONFIG_FLAGS, config.by_last_name(IDLE_KEYS))
        if args.config_file or args.data_path:
            self.apply_preset(args, "upstream")
            if "output_dir" not in args.typed:  # upstream's name for it, without its time stamp
                name = f"{args.model}_{args.dataset_name}_{args.lr}_{args.exp_name}"
                args.output_dir = str(Path(args.exp_dir or "exp/log_train", name))
        else:
            is_demo = args.preset == "demo" or not (args.preset or args.applies)
            self.apply_preset(args, "demo" if is_demo else "tuned")

        for head in HEADS:
            if getattr(args, f"num_layer_{head}") not in (None, len(getattr(args, f"hidden_dim_{head}"))):
                self.error(f"num_layer_{head} must be the length of hidden_dim_{head}")
        snapshots.check_flags(self, args)
        if args.val and args.resume_model != "None":  # upstream's configs spell it so
            args.checkpoint = args.checkpoint or args.resume_model
        if args.applies:
            args.checkpoint = args.checkpoint or args.pretrained_model
        if args.applies and args.config_file:  # it serves any network, whatever sizes it gives
            args.typed = {name: flag for name, flag in args.typed.items() if args.affects[name] != "model"}
        cli.warn_unused(args, "opt")
        cli.warn_unused(args, "target ignore plot", not args.fit, "without --fit")
        cli.warn_unused(args, "pretrain", args.pretrain and not args.is_resume, "without is_resume")
        return args


def _read_config(args: Namespace) -> dict[str, Any]:
    values = config.read(args.config_file)
    if not args.test:
        values.pop("test.test_model", None)
    source = values.get("dataset.data_path")
    reads_folder = source and not (args.data_path or args.test or args.fit)
    if reads_folder and not Path(str(source)).is_dir():
        log.warn(f"there is no folder {source}, so the data sets are generated in memory")
        del values["dataset.data_path"]
    return values


# ------------------------------------------------------------------------------------------------------ data sets

COMPONENTS = 10
NOISE = 0.01
IRRELEVANT_SHARE = 0.25  # of the columns
UNREAD = [  # what the pickles hold besides the arrays
    "easydict.EasyDict",
    "collections.OrderedDict",
    "torch._utils._rebuild_tensor_v2",
    "torch.storage._load_from_bytes",
]


def load(args: Namespace) -> Data:
    """The sets of --data_path, or of upstream's generator."""
    sets = {split: load_sets(args, split) for split in SEEDS}
    train, dev, test = sets.values()
    order = Shuffled(len(train), args.batch_size, args.seed)

    def batch(step: int) -> Sets:
        if args.shuffle:
            return [train[row] for row in order(step)]
        first = step % order.per_epoch * args.batch_size
        return train[first : first + args.batch_size]

    fingerprints = {}
    for split in SEEDS if args.data_path else []:
        arrays = [one[key].numpy() for one in sets[split] for key in ("X", "f")]
        fingerprints[split] = folder.fingerprint(*arrays)
    return Data(train, dev, test, batch, order.per_epoch, fingerprints)


def load_sets(args: Namespace, split: str) -> Sets:
    """The "train", "dev" or "test" sets, read from --data_path or else generated."""
    sets = _read(args.data_path, split, args.is_val) if args.data_path else generate(SEEDS[split], args.num_sets)
    most = None if split == "train" else args.subsample_size
    return [one | {"noise": torch.tensor([args.epsilon])} for one in islice(sets, most)]


def generate(seed: int, count: int, columns: tuple[int, int] = (2, 15), points: int = 30) -> Iterator[DataSet]:
    """Upstream's generator, draw for draw. `columns` has the fewest and the most, and `points` is the mean number."""
    random = np.random.RandomState(seed)
    fewest, most = columns
    widths = random.randint(fewest, most + 1, count)
    heights = random.poisson(points, count)
    for n, d in log.counted(list(zip(heights, widths, strict=True)), "generating", "sets"):
        inputs = 2 * random.rand(2, n, d) - 1  # for the two functions
        weights = random.dirichlet(np.ones(COMPONENTS), d)
        lengths = 0.05 * 30 ** random.rand(COMPONENTS, d).T  # log-uniform from 0.05 to 1.5
        choices = random.multinomial(1, [1 - IRRELEVANT_SHARE, IRRELEVANT_SHARE], d)
        lengths[choices[:, 1] == 1] = IRRELEVANT_LENGTH
        kernel = Kernel(variances_of(lengths)[None], torch.tensor(weights)[None])
        mean, deviation = standardiser(inputs[0])
        made: DataSet = {}
        for x, ending in zip(inputs, FUNCTIONS, strict=True):
            scaled = torch.tensor((x - mean) / deviation * X_SCALE)
            made |= draw_function(kernel, scaled[None], NOISE, random, ending)
        yield {key: value[0] for key, value in made.items()}


def _read(source: str, split: str, with_optimised: bool) -> Iterator[DataSet]:
    """Only the test split may be absent."""
    paths = sorted(Path(source).glob(f"*_{split}_*.p"))
    if not paths and split != "test":
        raise InputError(f"{source} has no files named like synthetic_{split}_0000000.p")
    for path in log.counted(paths, f"reading {split}", "sets"):
        stored = pickles.load(path, UNREAD)
        try:
            yield _as_set(stored, with_optimised)
        except (KeyError, ValueError, TypeError) as error:
            raise InputError(f"{path} is not one of upstream's data sets: {error!r}") from error


def _as_set(stored: Mapping[str, Any], with_optimised: bool) -> DataSet:
    n, d = np.shape(stored["X"])
    if not n * d:
        raise ValueError("it is empty")
    arrays = {}
    for ending, theirs in zip(FUNCTIONS, ("", "_test"), strict=True):
        for key, shape in (("X" + ending, (n, d)), ("f" + ending, (n,))):
            arrays[key] = np.asarray_chkfinite(stored[key], np.float32).reshape(shape)
        generating = stored["nmll" + theirs]
        optimised = stored.get("nmll_opt_sm" + theirs, generating) if with_optimised else generating
        for key, value in (("nmll", generating), ("optimised", optimised)):
            arrays[key + ending] = np.array(value, np.float32).reshape(())
    return {key: torch.tensor(value) for key, value in arrays.items()}


# -------------------------------------------------------------------------------------------------------- weights


def pretrained(model: nn.Module, weights: Weights, args: Namespace) -> Weights:
    """Under pretrain, the model keeps its own weights wherever name and shape do not match."""
    own = model.state_dict()
    matching = {name: weights[name] for name in own.keys() & weights if own[name].shape == weights[name].shape}
    if not matching:
        raise InputError(f"no weight of {args.resume_model} fits this model")
    skipped = sorted({*own, *weights} - matching.keys())
    log.info(f"pretrain skipped: {', '.join(skipped) or 'nothing'}")
    return own | matching


def settings_of(weights: Weights) -> dict[str, Any]:
    """The flags that give a network of these shapes, and that apply it as upstream does."""

    def widths(prefix: str, suffix: str = ".weight") -> list[int]:
        return [len(weights[name]) for name in weights if name.startswith(prefix) and name.endswith(suffix)]

    projection = weights.get("input_projection.linear_layer.weight")
    if projection is None or not widths("filter_var."):
        raise InputError("those weights are another kind of model's")
    width, inputs = projection.shape
    return {
        "model": "GpSMDoubleAtt" if widths("filter_mu.") else "GpSMDoubleAttNoMu",
        "att1_hidden_dim": width,
        "partial_residuals": inputs == 3,
        "num_mix": widths("filter_var.")[-1],
        **{f"num_attentions{k}": len(widths(f"self_attentions{k}.", ".layer_norm.bias")) for k in (1, 2)},
        **{f"hidden_dim_{head}": widths(f"filter_{head}.")[:-1] for head in HEADS},
        "refine": 0,
        "seasons": False,
        "blend": False,
    }


# -------------------------------------------------------------------------------------------------------- reports

RULE = "-" * 80
VALIDATION_STATS = {  # upstream's name for each of our scores
    "val_loss": "nmll",
    "nmll_loss_val": "nmll",
    "nmll_loss_orig_val": "orig",
    "win_pct_val": "orig_wins",
    "nmll_loss_test_val": "nmll_2",
    "nmll_loss_test_orig_val": "orig_2",
    "win_pct_val_test": "orig_wins_2",
}


def scores_line(scores: Scores) -> str:
    """Upstream's generator stores copies of the generating kernel's NMLL as optimised ones. Those do not count."""
    line = (
        "Loss = {nmll:.4f}, NMLL = {nmll:.4f}, NMLL_{0} = {reference:.4f}, Win_pct = {wins:.2%}, "
        "NMLL_test = {nmll_2:.4f}, NMLL_test_{0} = {reference_2:.4f}, Win_pct_test = {wins_2:.2%}"
    )
    return line.format("orig" if scores["reference"] == scores["orig"] else "opt", **scores)


class Reports:
    """Upstream's log lines and files."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.args = run.args

    def starting_weights(self) -> dict[str, Any]:
        """`run.starting_weights`, with is_resume and pretrain. Call it first, since it may resume the run."""
        args = self.args
        if args.is_resume and not args.pretrain:
            start = snapshots.resume(self.run, args.resume_model)
        else:
            start = self.run.starting_weights(args.is_resume and args.resume_model)
        self.statistics = snapshots.Statistics(self.run)
        return start

    def after_step(self, losses: Tensor, epoch: int, batch: Sets, grad_norm: Tensor, rate: float) -> None:
        """`epoch` counts from 1."""
        step = self.run.step + 1  # since this one is not counted yet
        references = to_device(torch.stack([one["nmll"] for one in batch]), losses.device)
        by_set = torch.stack([losses, references, is_win(losses, references)])
        loss, orig, wins = by_set.mean(1)
        stats = {"train_loss": loss, "nmll_loss_train_orig": orig, "win_pct_train": wins, "grad_norm": grad_norm}
        self.statistics.add(step, stats)
        if self.args.display_iter and step % self.args.display_iter == 0:
            log.info(
                f"Loss @ epoch {epoch:04d} iteration {step:08d} = {loss:.4f}, NMLL = {loss:.4f}, "
                f"NMLL_orig = {orig:.4f}, Win_pct = {wins:.2%}, Grad_norm = {grad_norm:.4f}, LR = {rate:.2e}"
            )

    def after_epoch(self, epoch: int, valid: Scores | None) -> None:
        """After this many epochs and any validation: stop by upstream's rule, and write what is due."""
        run = self.run
        self.statistics.fetch()
        if valid:
            self.statistics.add(run.step, {theirs: valid[ours] for theirs, ours in VALIDATION_STATS.items()})
            if self.args.display_iter:
                log.info(RULE, f"Avg. Validation {scores_line(valid)}", RULE)
                log.info(f"Current Best Validation Loss = {run.best['valid']['nmll']:.4f}")
            if self.args.patience == 0 and self.statistics.has_stalled():
                run.end_early()
        snapshots.save_config(run, CONFIG_FLAGS)
        if epoch and epoch % self.args.snapshot_epoch == 0:
            snapshots.save(run, f"{epoch:07d}", epoch)
        if run.best.get("step") == run.step:
            snapshots.save(run, "best", epoch)
        if "stopped_at" in run.state:
            snapshots.save(run, "last", epoch)

    def after_training(self, data: Data) -> None:
        """Score the last weights on the first training and dev sets, and on a sample of each. Write the files."""
        run = self.run
        args = self.args
        random = np.random.default_rng(args.seed)
        stats = {}
        for split, short_name in (("train", "tr"), ("dev", "dev")):
            own = getattr(data, split)
            scores = evaluate(run.model, own[: args.subsample_size], args.free_scale)
            log.info(f"last weights on {split}: {scores_line(scores)}")
            drawn = random.permutation(len(own))[: args.sample_size * args.batch_size]
            scores = evaluate(run.model, [own[k] for k in drawn], args.free_scale)
            stats[f"win_count_{short_name}"] = [scores["wins"]]
            stats[f"nmll_loss_sample_{short_name}"] = [scores["nmll"]]
        snapshots.save(run, "final", run.step // data.per_epoch)
        self.statistics.save(**stats, nmll_loss_train=self.statistics.lists.get("train_loss", []))
