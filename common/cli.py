"""The flags that every trainer takes, presets, and the step from an error to an exit status."""

import argparse
import functools
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from common import log, ranks, stop
from common.errors import Failure, InputError, Stopped

__all__ = [
    "GUESSED", "OFF", "ON", "Parser", "command", "count", "fraction", "integers", "nonnegative", "positive", "program",
    "refuse_other_model", "settle", "share", "warn_unused",
]  # fmt: skip


def _value(convert: Callable[[str], Any], accept: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if accept(value := convert(text)):
                return value
        except (KeyError, ValueError):
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return parse


def integers(least: int) -> Callable[[str], Any]:
    """A list such as 512,512,1024 or 128-64-32."""
    return _value(
        lambda text: [int(part) for part in re.split("[,-]", text)],
        lambda values: least <= min(values) and max(values) < 2**31,
        f"a comma-separated list of whole numbers from {least}",
    )


TRUTH = dict.fromkeys("y yes t true on 1".split(), True) | dict.fromkeys("n no f false off 0".split(), False)
boolean = _value(lambda text: TRUTH[text.lower()], lambda _: True, "true or false")
count = _value(int, lambda value: 0 <= value < 2**63, "a whole number from 0")
positive = _value(int, lambda value: 0 < value < 2**31, "a whole number from 1")
nonnegative = _value(float, lambda value: 0 <= value < math.inf, "a number from 0")
fraction = _value(float, lambda value: 0 <= value < 1, "a number from 0 to below 1")
share = _value(float, lambda value: 0 < value <= 1, "a number above 0, up to 1")
# Switches, by their default. `--name` turns one on, and `--name false` turns it off or undoes a preset.
OFF: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "default": False, "metavar": "BOOL"}
ON, GUESSED = OFF | {"default": True}, OFF | {"default": None}


class _Store(argparse.Action):
    """Store a value, and note in `args.typed` the spelling under which it was given."""

    def __call__(self, parser: argparse.ArgumentParser, args: Any, value: Any, spelling: str | None = None) -> None:
        if args.typed.get(self.dest, spelling) != spelling and getattr(args, self.dest) != value:
            parser.error(f"{args.typed[self.dest]} and {spelling} are the same setting, but disagree")
        if self.nargs == "+" and self.dest in args.typed:
            value = getattr(args, self.dest) + value
        args.typed[self.dest] = spelling
        setattr(args, self.dest, value)


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        hidden = action.default is None or action.default is False or action.default == argparse.SUPPRESS
        return f"{action.help}" + ("" if hidden else " (default %(default)s)")


class Parser(argparse.ArgumentParser):
    """An argument parser that starts with the shared flags. `aliases` gives upstream's names for some of them."""

    def __init__(
        self,
        trainer: str,
        doc: str | None,
        presets: Mapping[str, Mapping[str, Any]],
        aliases: Mapping[str, str],
        splits: Sequence[str] = ("random", "last"),
    ) -> None:
        listed = "\n".join(f"  {name}: {log.fields(values)}" for name, values in presets.items())
        epilog = f"presets, as changes to the defaults above:\n{listed}"
        usage = f"{program(trainer)} [--train_data PATH] [--predict PATH] [flags]"
        super().__init__(trainer, usage, doc, epilog, formatter_class=_Help, allow_abbrev=False)
        self.register("action", None, _Store)
        self.presets, self.aliases = presets, aliases

        add = self.group("start here")
        add("--train_data", metavar="PATH", help="file or folder to learn from; without it, a demo on generated data")
        add("--test_data", metavar="PATH", help="scored once, by the best model")
        add("--output_dir", metavar="DIR", help=f"the run's folder (default runs/{trainer})")
        add("--predict", metavar="PATH", help="apply the trained model to this file")
        add("--predictions_path", metavar="FILE", help="where predictions go (default: in the run's folder)")
        add("--checkpoint", metavar="FILE", help="the model to apply (default: the best in the run's folder)")
        add("--preset", choices=list(presets), help="a set of defaults (default: by the way the data is named)")

        add = self.group("validation")
        add("--valid_data", metavar="PATH", help="chooses the best model (default: held out of the training data)")
        add("--valid_fraction", type=fraction, default=0.1, help="share held out; 0: none, and best means last")
        add("--split", choices=splits, default="random", help="what is held out; last: by time, else row")
        add("--split_seed", type=count, default=0, help="seed of the random split")

        add = self.group("batch jobs")
        add("--max_minutes", type=nonnegative, default=0, help="save and stop after this long; 0: never")
        add("--stop_after_steps", type=count, default=0, help="save and stop after this many more steps; 0: never")
        add("--checkpoint_seconds", type=nonnegative, default=300, help="period of safety saves; 0: every step")
        add("--restart", **OFF, help="move the folder's run into a subfolder and start over")
        add("--init_from", metavar="FILE", help="start a new run from these weights, matched by id")

        add = self.group("machine and reports")
        add("--seed", type=count, default=0, help="seed of weights, order and dropout")
        add("--threads", type=count, default=0, help="CPU threads; 0: the job's allocation")
        add("--forcecpu", **OFF, help="use the CPU even if there is a GPU")
        add("--forcecuda", **OFF, help="fail if there is no GPU")
        add("--gpu_ids", type=integers(0), default=[0], help="several ids split each batch over those GPUs")
        add("--amp", **OFF, help="compute in bfloat16 on a GPU")
        add("--silent", **OFF, help="print errors only")
        add("--tensorboard", **OFF, help="write event files")
        add("--profile", **OFF, help="print the costliest operators of the first steps, and write trace.json")

    def group(self, title: str) -> Callable[..., None]:
        """The add_argument of a titled group of flags."""
        group = next((old for old in self._action_groups if old.title == title), None) or self.add_argument_group(title)

        def add(*names: str, **options: Any) -> None:
            if "type" in options:
                options.setdefault("metavar", "N" if options["type"] in (count, positive, int) else "X")
            group.add_argument(*names, *self.aliases.get(names[-1], "").split(), **options)

        return add

    def reword(self, **helps: str | None) -> None:
        """Another help for shared flags that mean something else in a script. None hides one that it refuses."""
        for name, text in helps.items():
            self._option_string_actions[f"--{name}"].help = text or argparse.SUPPRESS

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """The typed flags over the built-in defaults. Follow with `apply_preset`."""
        args = self.parse_args(argv, argparse.Namespace(typed={}))
        log.reset(args.silent)
        stop.after_minutes(args.max_minutes)
        if args.forcecpu and args.forcecuda:
            self.error("--forcecpu and --forcecuda contradict each other")
        if args.threads > 1024:
            self.error("--threads is limited to 1024")
        for name in ("train_data", "valid_data", "test_data", "output_dir", "predict", "checkpoint", "init_from"):
            if getattr(args, name) == "":  # usually an unset shell variable, which must not start a demo
                self.error(f"{args.typed[name]} is empty")
        return args

    def add_config(self, args: argparse.Namespace, flags: Sequence[str]) -> None:
        """Take a config file's keys, written as flags, unless the command line has set them."""
        config = self.parse_args(flags, argparse.Namespace(typed={}))
        vars(args).update({name: getattr(config, name) for name in config.typed if name not in args.typed})
        args.typed = config.typed | args.typed

    def apply_preset(self, args: argparse.Namespace, implied: str) -> None:
        """Fill in the untyped flags from --preset, or else from the preset that the way of naming the data implies."""
        args.preset = args.preset or implied
        vars(args).update({name: value for name, value in self.presets[args.preset].items() if name not in args.typed})
        args.output_dir = args.output_dir or f"runs/{self.prog}{'-demo' if implied == 'demo' else ''}"

    def check_data_flags(self, args: argparse.Namespace, has_training_data: object = False) -> None:
        if (args.valid_data or args.test_data) and not (args.train_data or has_training_data):
            self.error("validation and test data need --train_data; --predict FILE scores a trained model")
        if (args.checkpoint or args.predictions_path) and not args.predict:
            self.error("say what to apply the model to, with --predict FILE")

    @staticmethod
    def implied_by_data(args: argparse.Namespace, applying: object = False) -> str:
        """Applying a model never means the demo's, unless that is asked for."""
        applying = applying or args.predict or args.checkpoint or args.predictions_path
        return "tuned" if args.train_data or (applying and args.preset != "demo") else "demo"


def warn_unused(args: argparse.Namespace, names: str, unused: object = True, why: str = "") -> None:
    for name in names.split():
        if unused and name in args.typed:
            log.warn(f"{args.typed[name]} does nothing {why}".strip())


def settle(args: argparse.Namespace, inherited: Mapping[str, Any], **values: object) -> None:
    """Give flags that a preset left at `auto` these values, or those of a run that this one goes on from."""
    vars(args).update({name: inherited.get(name, v) for name, v in values.items() if getattr(args, name) == "auto"})


def refuse_other_model(args: argparse.Namespace, settings: Mapping[str, Any], names: Sequence[str]) -> None:
    """A trained model needs no model flags, but one that is typed must not be silently overruled."""
    for name in names:
        if name in args.typed and getattr(args, name) != settings[name]:
            raise InputError(f"--{name} is {getattr(args, name)}, but the model's is {settings[name]}; drop the flag")


def program(trainer: str) -> str:
    """How this command was started, for messages that suggest another."""
    started = Path(sys.argv[0])
    if started.stem.replace("-", "_") != trainer:
        return f"python {trainer}.py"
    return f"python {started}" if started.suffix == ".py" else started.name


def command(body: Callable[[Sequence[str] | None], None]) -> Callable[..., int]:
    """Make `body` a main function: signals ask it to stop, and a Failure becomes one message and an exit status."""

    @functools.wraps(body)
    def main(argv: Sequence[str] | None = None) -> int:
        with stop.on_signals(), ranks.launched():
            try:
                body(argv)
            except Failure as failure:
                (log.info if failure.status in (0, Stopped.status) else log.error)(str(failure))
                return failure.status
            except (MemoryError, RuntimeError) as error:
                if ranks.count() > 1 and re.search("[Cc]onnection (closed|reset)|Broken pipe", str(error)):
                    log.error("another rank has ended. If it was killed, the same command continues the run")
                    return Failure.status
                if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
                    raise
                log.error("out of memory. Use a smaller batch or model, or give the job more")
                return InputError.status
            finally:
                log.reset()
        return 0

    return main
