"""The ways of NNI's TextNAS example: its flags, data folder, architecture files, checkpoints and log lines."""

import json
import re
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from common import checkpoint, cli, log, sentences
from common.errors import InputError
from common.run import Run
from common.upstream.parser import PRESETS, UpstreamParser

ALIASES = {"--seed": "--global_seed", "--restart": "--reset_output_dir"}
# What --data_path holds.
TREES = {"train_data": "sst/trees/train.txt", "valid_data": "sst/trees/dev.txt", "test_data": "sst/trees/test.txt"}
VECTORS = "glove.840B.300d.txt"

# A layer's operation, the layer that it reads, and the layers that are added to its output. This is a plain tuple,
# since architectures are stored in checkpoints and are compared by their repr.
Choice = tuple[int, int, Sequence[int]]
STEM = -1  # what the first layer reads
OPERATIONS = range(8)
WINDOWS = {None: (1, 5), False: (1,), True: (5,)}  # by --multi_path: how many earlier layers a layer may choose from


class Parser(UpstreamParser):
    """With upstream's flags and aliases."""

    reporting_flags = ("load_checkpoint", "log_every")

    def __init__(self, trainer: str, doc: str | None, presets: Mapping[str, Any]) -> None:
        super().__init__(trainer, doc, presets, ALIASES)
        add = self.group("upstream's other flags")
        add("--is_mask", **cli.ON, help="Set the padding to 0 between attention and the next batch norm.")
        add("--child_optim_algo", choices=["adam"], default="adam", help="Adam is the only optimizer.")
        add(
            "--child_lr_decay_scheme", choices=["cosine"], default="cosine", help="Cosine cycles are the only schedule."
        )
        add(
            "--child_out_filters_scale",
            type=cli.positive,
            default=1,
            affects="model",
            help="Multiply the width of the layers by N.",
        )
        add = self.group("upstream's other flags", affects="nothing")  # the architecture itself is compared
        add(
            "--data_path", metavar="DIR", help="The folder with sst/trees/{train,dev,test}.txt and glove.840B.300d.txt."
        )
        add("--child_fixed_arc", metavar="FILE", help="Read the architecture from this JSON file, as NNI writes it.")
        add(
            "--multi_path",
            **cli.GUESSED,
            help="Whether a layer may read any of the last 5. Otherwise the file decides.",
        )
        add(
            "--load_checkpoint", **cli.OFF, help="Go on from upstream's model.pth in the folder. Our runs always go on."
        )
        add("--log_every", type=cli.count, default=50, help="Log a batch's loss every N steps. 0 means never.")
        add("--fixed_seed", **cli.ON, help="Make cuDNN deterministic.")
        add("--is_cuda", **cli.ON, help="False means the same as --forcecpu.")
        add("--child_lr", metavar="VALUE", help="This is accepted, but does nothing.")
        add("--checkpoint_dir", metavar="VALUE", help="This is accepted, but does nothing.")

    def resolve(self, argv: Sequence[str] | None) -> Namespace:
        """The flags over their preset, which is `upstream` if they name the data or the architecture in its ways."""
        args = self.parse(argv)
        if args.train_data and args.data_path:
            self.error("give only one of --train_data and --data_path")
        if (args.data_path or args.child_fixed_arc or args.preset in PRESETS) and not args.train_data:
            self.apply_preset(args, "upstream")
            _use_data_path(args, Path(args.data_path or "data"))
        else:
            self.apply_preset(args)
        self.check_data_flags(args)
        if not (args.is_cuda or args.forcecuda):
            args.forcecpu = True
        if args.load_checkpoint:
            args.restart = False
        cli.warn_unused(args, "child_lr checkpoint_dir")
        return args


def _use_data_path(args: Namespace, path: Path) -> None:
    """The files that no flag names are those in upstream's data folder."""
    for flag, name in TREES.items():
        if not getattr(args, flag):
            setattr(args, flag, str(path / name))
    if args.embedding_path is None and args.preset in PRESETS:
        vectors = path / VECTORS
        if vectors.exists():
            args.embedding_path = str(vectors)
        elif not args.predict:
            log.warn(f"there is no {vectors}, so all word vectors start at random")


def read_architecture(args: Namespace) -> list[Choice]:
    """That of --child_fixed_arc.

    A file fits a window of 1 or of 5 earlier layers. Where it fits both, --multi_path decides, as upstream.
    """
    path = args.child_fixed_arc
    for window in WINDOWS[args.multi_path]:
        try:
            layers = _parse(json.loads(Path(path).read_bytes()), window)
            break
        except KeyError as error:
            problem = f"the key {error} is missing"
        except (OSError, ValueError, TypeError, RecursionError) as error:
            problem = str(error) if args.multi_path is None else f"{error} under this --multi_path"
    else:
        raise InputError(f"{path} is not a usable architecture: {problem}")
    if "child_num_layers" in args.typed and args.child_num_layers != len(layers):
        raise InputError(f"--child_num_layers is {args.child_num_layers}, but {path} has {len(layers)}; drop the flag")
    return layers


def _parse(content: Mapping[str, Any], window: int) -> list[Choice]:
    """The first layer has one key, and each later one has three.

    Keys count on from the first layer's, which is LayerChoice1 unless NNI had built another model before.
    """
    first = min(int(re.sub(r"\D", "", key) or 1) for key in content)
    (operation,) = _chosen(content, f"LayerChoice{first}", OPERATIONS, only_one=True)
    layers: list[Choice] = [(operation, STEM, [])]
    depth = (len(content) + 4) // 3  # rounded up, so that a missing key is noticed
    for layer in range(1, depth):
        last_key = first + 3 * layer
        (operation,) = _chosen(content, f"LayerChoice{last_key - 1}", OPERATIONS, only_one=True)
        (source,) = _chosen(content, f"InputChoice{last_key - 2}", range(layer)[-window:], only_one=True)
        skips = _chosen(content, f"InputChoice{last_key}", range(layer))
        layers.append((operation, source, skips))
    return layers


def _chosen(content: Mapping[str, Any], key: str, candidates: range, only_one: bool = False) -> list[int]:
    """A key's value is a mask over the candidates, or indices into them, or their names."""
    value = content[key]
    if isinstance(value, dict):
        value = value.get("_idx")
    items = value if isinstance(value, list) else [value]
    is_mask = all(isinstance(item, bool | float) for item in items) and set(items) <= {0, 1}
    if is_mask and len(items) == len(candidates):
        items = [index for index, item in enumerate(items) if item]
    prefix = "layer_" if key.startswith("Input") else ""
    meanings: dict[Any, int] = dict(enumerate(candidates))
    meanings |= {f"{prefix}{number}": number for number in candidates}
    are_known = all(type(item) in (int, str) and item in meanings for item in items)
    if not are_known or (only_one and len(items) != 1):
        raise ValueError(f"{key} must choose {'one of' if only_one else 'among'} {candidates[0]} to {candidates[-1]}")
    return sorted({meanings[item] for item in items})


def complete(saved: Mapping[str, Any], args: Namespace, load_data: Callable[..., sentences.Data]) -> dict[str, Any]:
    """A checkpoint for upstream's. That holds no vocabulary, so one is made again from its data."""
    if not (args.train_data and "embedding.weight" in saved["model"]):
        raise InputError("upstream's checkpoints have no vocabulary: give the --data_path and flags of their run")
    return {**saved, "encoders": load_data(args, None, saved).encoders}


class Reports:
    """A run's model.pth, best_model.pth and log lines.

    `earlier` is the checkpoint that --load_checkpoint goes on from, in a folder that holds no run of ours.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.earlier = {}
        path = run.workspace() / "model.pth"
        if run.args.load_checkpoint and not run.resuming:
            if path.exists():
                self.earlier = checkpoint.load(path, run.trainer)
            else:
                log.warn(f"there is no {path} to go on from, so this is a new run")
        elif path.exists() and not path.with_name("config.json").exists():
            raise InputError(f"{path} would be lost. Go on from it with --load_checkpoint true, or change --output_dir")

    def starting_weights(self) -> dict[str, Any]:
        return self.earlier or self.run.starting_weights()

    def go_on(self, optimizer: Optimizer, per_epoch: int) -> None:
        """Call before the run begins. The epoch and Adam's moments come from `earlier`, but not Adam's settings."""
        self.per_epoch = per_epoch
        if "optimizer_state_dict" in self.earlier:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self.earlier["optimizer_state_dict"]["state"]})
            self.run.step = min(self.earlier["epoch"], self.run.args.num_epochs) * per_epoch

    def _save(self, name: str, model: nn.Module) -> None:
        """Upstream's keys beside ours, so that either program can load the file."""
        content = self.run.latest(model)
        content["epoch"] = content["step"] // self.per_epoch
        content["child_model_state_dict"] = content["model"]
        content["optimizer_state_dict"] = self.run.optimizers[0].state_dict()
        checkpoint.save(self.run.workspace() / name, content)

    def after_step(self, figures: Mapping[str, Tensor], epoch: int, rate: float, norm: Tensor, texts: int) -> None:
        """The line about one batch, if --log_every asks for it. Its minutes are those spent in steps."""
        run = self.run
        step = run.step + 1
        if run.args.log_every and step % run.args.log_every == 0:
            loss = figures["train_loss"]
            right = round(float(figures["train_accuracy"]) * texts)
            log.info(
                f"epoch={epoch:<5} ch_step={step:<6} loss={loss:<8.6f} lr={rate:<8.4f} |g|={norm:<8.4f} "
                f"tr_acc={right:<3}/{texts:>3} mins={run.timer.seconds / 60:.2f}"
            )

    def report_test(self, model: nn.Module, data: sentences.Data, epoch: int) -> None:
        """The lines with the test score, under upstream's presets. Here that score decides nothing."""
        run = self.run
        if run.args.preset in PRESETS:
            scores = sentences.evaluate(model, data.test, run.args.eval_batch_size)
            if scores.get("loss"):
                log.info(f"Epoch {epoch + 1}: Eval")
                log.info(f"ch_step={run.step} test_accuracy={scores['accuracy']:.4f} test_loss={scores['loss']:.4f}")

    def after_epoch(self, validated: nn.Module) -> None:
        """Write the files that are due. It is also called for a validation within an epoch."""
        run = self.run
        if run.best.get("step") == run.step:
            self._save("best_model.pth", validated)
        if run.step % self.per_epoch == 0:
            self._save("model.pth", run.model)
