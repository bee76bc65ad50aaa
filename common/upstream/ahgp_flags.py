"""AHGP's config files, and those of its flags that training on generated data does not need."""

from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from common import cli, log
from common.upstream import ahgp_protocol, config, snapshots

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
IDLE_KEYS = [
    "runner",
    "is_debug",
    "dataset.loader_name",
    "dataset.epsilon",
    "dataset.output_dim",
    "model.is_no_mu",
    "model.output_dim",
    "model.att1_intermediate_dim",
    "model.att2_intermediate_dim",
    "model.lambda_KL",
    "model.is_param_dim_diff",
    "model.data_dim",
    "train.lr_decay",
    "train.lr_decay_steps",
    "train.num_pairs",
    "train.num_workers",
    "test.num_workers",
    "test.is_test_data_diff",
]
NO_EFFECT_ON_WEIGHTS = [
    "exp_name",
    "pretrain",
    "sample_size",
    "pretrained_model",
    "opt",
    *(field.name for field in fields(ahgp_protocol.Protocol)),
    *snapshots.NO_EFFECT_ON_WEIGHTS,
]


def add_flags(parser: cli.Parser) -> None:
    ahgp_protocol.add_flags(parser.group)
    add = parser.group("upstream's other flags and keys")
    snapshots.add_flags(add)
    add("-v", "--val", **cli.OFF, help="Only score --resume_model, or the run's best model, on the validation sets.")
    add("--exp_name", default="train", metavar="NAME", help="The last part of the run folder's name.")
    add("--pretrain", **cli.OFF, help="With --is_resume, start a new run from the weights whose names match.")
    add("--pretrained_model", metavar="FILE", help="The model that --fit applies, unless --checkpoint is given.")
    add("--is_val", **cli.ON, help="Compare with the stored optimised kernels, where the pickles have them.")
    add("--sample_size", type=cli.positive, default=32, help="The number of batches in train_stats.p's last sample.")
    add("--input_dim", type=int, choices=[1], default=1, help="The number of values in a cell, which must be 1.")
    for head in HEADS:
        add(f"--num_layer_{head}", type=cli.positive, help=f"If given, it must be the length of --hidden_dim_{head}.")
    add("-opt", dest="opt", **cli.OFF, help="This is accepted, but does nothing.")


def add_config(parser: cli.Parser, args: Namespace) -> None:
    """Take the keys of --config_file that the command line has not set."""
    values = config.read(args.config_file)
    if not args.test:
        values.pop("test.test_model", None)
    folder = values.get("dataset.data_path")
    reads_folder = folder and not (args.data_path or args.test or args.fit)
    if reads_folder and not Path(str(folder)).is_dir():
        log.warn(f"there is no folder {folder}, so the data sets are generated in memory")
        del values["dataset.data_path"]
    parser.add_config(args, config.as_flags(values, CONFIG_FLAGS, IDLE_KEYS))


def run_folder(args: Namespace) -> str:
    """Upstream's name for the run's folder, without its time stamp."""
    name = f"{args.model}_{args.dataset_name}_{args.lr}_{args.exp_name}"
    return str(Path(args.exp_dir or "exp/log_train", name))


def check_flags(parser: cli.Parser, args: Namespace) -> None:
    for head in HEADS:
        layers = getattr(args, f"num_layer_{head}")
        widths = getattr(args, f"hidden_dim_{head}")
        if layers not in (None, len(widths)):
            parser.error(f"num_layer_{head} must be the length of hidden_dim_{head}")
    snapshots.check_flags(args)
    cli.warn_unused(args, "opt")
