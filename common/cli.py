"""The flags that every trainer takes, presets, and the step from an error to an exit status."""

import argparse
import functools
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from common import log, ranks, stop
from common.errors import Failure, InputError, Stopped

MAX_THREADS = 1024


def _value(convert: Callable[[str], Any], accept: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    """An argparse `type` whose error says what is wanted."""

    def parse(text: str) -> Any:
        try:
            value = convert(text)
            if accept(value):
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


def repeats(least: int) -> Callable[[str], Any]:
    """How many layers or rounds. Millions would hang the program before its check of memory."""
    return _value(int, lambda value: least <= value <= 10_000, f"a whole number from {least} to 10,000")


TRUTH = dict.fromkeys(["y", "yes", "t", "true", "on", "1"], True)
TRUTH |= dict.fromkeys(["n", "no", "f", "false", "off", "0"], False)
boolean = _value(lambda text: TRUTH[text.lower()], lambda _: True, "true or false")
count = _value(int, lambda value: 0 <= value < 2**63, "a whole number from 0")
positive = _value(int, lambda value: 0 < value < 2**31, "a whole number from 1")
factor = _value(float, lambda value: 0 <= value <= 1e30, "a number from 0 to 1e30")  # which fits in float32
fraction = _value(float, lambda value: 0 <= value < 1, "a number from 0 to below 1")
share = _value(float, lambda value: 0 < value <= 1, "a number above 0, up to 1")
_threads = _value(int, lambda value: 0 <= value <= MAX_THREADS, f"a whole number from 0 to {MAX_THREADS}")

# Switches, by their default. `--name` turns one on, and `--name false` turns it off or undoes a preset.
OFF: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "default": False, "metavar": "BOOL"}
ON = OFF | {"default": True}
GUESSED = OFF | {"default": None}


def _ids(text: str) -> list[int]:
    ids: list[int] = integers(0)(text)
    if "-" in text and len(ids) <= max(ids) - min(ids):  # 0-3 could be two or four
        raise argparse.ArgumentTypeError(f"list every id, as in 0,1,2,3, not {text!r}")
    return ids


class _Store(argparse.Action):
    """Store a value, and note in `args.typed` the spelling under which it was given."""

    def __call__(self, parser: argparse.ArgumentParser, args: Any, value: Any, spelling: str | None = None) -> None:
        earlier_spelling = args.typed.get(self.dest)
        if earlier_spelling:
            earlier_value = getattr(args, self.dest)
            if earlier_spelling != spelling and earlier_value != value:
                parser.error(f"{earlier_spelling} and {spelling} are the same setting, but disagree")
            if self.nargs == "+":
                value = earlier_value + value
        args.typed[self.dest] = spelling
        setattr(args, self.dest, value)


def as_typed(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "none"
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    return "chosen from the data" if value == "auto" else str(value)


class Parser(argparse.ArgumentParser):
    """An argument parser that starts with the shared flags. `aliases` gives upstream's names for some of them.

    Beside the flags' values, the parsed `args` have `typed`, the spelling of each flag that was given, and `affects`,
    which says of each flag what `group` describes.
    """

    def __init__(
        self,
        trainer: str,
        doc: str | None,
        presets: Mapping[str, Mapping[str, Any]],
        aliases: Mapping[str, str] | None = None,
        splits: Sequence[str] = ("random", "last"),
    ) -> None:
        self.presets = presets
        self.aliases = aliases or {}
        self.affects: dict[str, str] = {}
        super().__init__(
            prog=trainer,
            usage=f"{program(trainer)} [--train_data PATH] [--predict PATH] [flags]",
            description=doc,
            epilog="Each default is that of the preset `tuned`. Other presets are named where they differ.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.register("action", None, _Store)

        add = self.group("start here", affects="nothing")  # the data is compared by its content
        add("--train_data", metavar="PATH", help="The file or folder to learn from. Without it, a demo runs.")
        add("--valid_data", metavar="PATH", help="Data that chooses the best model. Without it, some is held out.")
        add("--test_data", metavar="PATH", help="Data that the best model is scored on, once, at the end.")
        add("--output_dir", metavar="DIR", help=f"The run's folder. Unless given, it is runs/{trainer}.")
        add("--predict", metavar="PATH", help="Apply the trained model to this file.")
        add("--predictions_path", metavar="FILE", help="Write the predictions here, and not in the run's folder.")
        add("--checkpoint", metavar="FILE", help="Apply this model, and not the best one in the run's folder.")
        add("--preset", choices=list(presets), help="A set of defaults. Unless given, the data flags decide it.")

        add = self.group("validation")
        add("--valid_fraction", type=fraction, default=0.1, help="The share held out. With 0, the last model is kept.")
        add("--split", choices=splits, default="random", help="What is held out. `last` goes by time, else by row.")
        add("--split_seed", type=count, default=0, help="The seed of the random split.")

        add = self.group("batch jobs", affects="nothing")
        add(
            "--max_minutes",
            type=factor,
            default=0,
            help="Save and stop after this long, but not before the run has got further.",
        )
        add("--stop_after_steps", type=count, default=0, help="Save and stop after N more steps. 0 means never.")
        add("--checkpoint_seconds", type=factor, default=300, help="Save this often. 0 means at every step.")
        add("--restart", **OFF, help="Move the folder's run into a subfolder, and start over.")
        add("--allow_edits", **OFF, help="Go on with the folder's run, though the code has been edited since it began.")
        add("--init_from", metavar="FILE", help="Start a new run from these weights, which are matched by id.")

        add = self.group("machine and reports")
        add("--seed", type=count, default=0, help="The seed of the starting weights, the data's order and dropout.")
        add("--amp", **OFF, help="Train in bfloat16, on a GPU or on a CPU that has it.")
        add = self.group("machine and reports", affects="nothing")
        add("--threads", type=_threads, default=0, help="The number of CPU threads. 0 follows the job's allocation.")
        add("--forcecpu", **OFF, help="Use the CPU even if there is a GPU.")
        add("--forcecuda", **OFF, help="Fail if there is no GPU.")
        add("--gpu_ids", type=_ids, help="The GPUs to use, by default the first. Several split each batch.")
        add("--tf32", **OFF, help="Let a GPU's training steps round the inputs of matrix products to 10 bits.")
        add("--silent", **OFF, help="Print nothing but errors.")
        add("--tensorboard", **OFF, help="Write event files for TensorBoard.")
        add("--profile", **OFF, help="Print the costliest operators of the first steps, and write trace.json.")

    def group(self, title: str, affects: str = "training") -> Callable[..., None]:
        """The add_argument of a titled group of flags. `affects` may also be given for a single flag.

        A resume refuses another value for a flag that affects "training" or the "model". Predicting refuses one that
        affects the "model". A flag that affects "nothing" in the weights may differ from one start to the next.
        So may one that affects "later", but unless it is typed, that keeps the run's value.
        """
        groups = {group.title: group for group in self._action_groups}
        group = groups.get(title) or self.add_argument_group(title)

        def add(*names: str, affects: str = affects, **options: Any) -> None:
            if "type" in options:
                is_whole = options["type"] in (count, positive, int) or type(options.get("default")) is int
                options.setdefault("metavar", "N" if is_whole else "X")
            aliases = self.aliases.get(names[-1], "").split()
            self.affects[group.add_argument(*names, *aliases, **options).dest] = affects

        return add

    def reword(self, **helps: str | None) -> None:
        """Another help for shared flags that mean something else in a script. None hides one that it refuses."""
        for name, text in helps.items():
            self._option_string_actions[f"--{name}"].help = text or argparse.SUPPRESS

    def format_help(self) -> str:
        """Everyday flags come first, and each flag ends with the values that the presets give it."""
        self._action_groups.sort(key=lambda group: _place_in_help(group.title or ""))
        helps = {action: action.help for action in self._actions}
        for action in helps:
            if argparse.SUPPRESS not in (action.help, action.default):
                action.help = f"{action.help}{self._describe_defaults(action)}"
        text = super().format_help()
        for action, plain in helps.items():
            action.help = plain
        return text

    def _describe_defaults(self, action: argparse.Action) -> str:
        tuned = self.presets.get("tuned", {}).get(action.dest, action.default)
        notes = []
        if tuned is not None and tuned is not False:
            notes.append(f"default: {as_typed(tuned)}")
        for name, preset in self.presets.items():
            value = preset.get(action.dest, action.default)
            if value != tuned:
                notes.append(f"{name}: {as_typed(value)}")
        return f" ({'; '.join(notes)})" if notes else ""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")

    def resolve(self, argv: Sequence[str] | None) -> Namespace:
        """The typed flags over their preset. The parsers of common/upstream/ add the originals' ways to this."""
        args = self.parse(argv)
        self.apply_preset(args)
        self.check_data_flags(args)
        return args

    def read(self, argv: Sequence[str] | None) -> Namespace:
        """Unlike `parse`, this leaves the log and the clock alone."""
        return self.parse_args(argv, Namespace(typed={}, affects=self.affects))

    def parse(self, argv: Sequence[str] | None) -> Namespace:
        """The typed flags over the built-in defaults. Follow with `apply_preset`."""
        args = self.read(argv)
        log.reset(args.silent)
        stop.after_minutes(args.max_minutes)
        if args.forcecpu and args.forcecuda:
            self.error("--forcecpu and --forcecuda contradict each other")
        for name in ("train_data", "valid_data", "test_data", "output_dir", "predict", "checkpoint", "init_from"):
            if getattr(args, name) == "":  # usually an unset shell variable, which must not start a demo
                self.error(f"{args.typed[name]} is empty")
        return args

    def apply_preset(self, args: Namespace, implied: str | None = None) -> None:
        """Fill in the untyped flags from --preset, or else from the preset that the way of naming the data implies."""
        if not implied:  # applying a model never means the demo's, unless that is asked for
            is_applied = args.predict or args.checkpoint or args.predictions_path
            implied = "tuned" if args.train_data or (is_applied and args.preset != "demo") else "demo"
        args.preset = args.preset or implied
        for name, value in self.presets[args.preset].items():
            if name not in args.typed:
                setattr(args, name, value)
        if not args.output_dir:
            args.output_dir = f"runs/{self.prog}-demo" if implied == "demo" else f"runs/{self.prog}"

    def check_data_flags(self, args: Namespace, has_training_data: object = False) -> None:
        if (args.valid_data or args.test_data) and not (args.train_data or has_training_data):
            self.error("validation and test data need --train_data; --predict FILE scores a trained model")
        if (args.checkpoint or args.predictions_path) and not args.predict:
            self.error("say what to apply the model to, with --predict FILE")


def _place_in_help(title: str) -> int:
    if title == "start here":
        return 0
    if title.startswith(("reading tables", "machine")):
        return 2
    return 3 if title.startswith(("upstream", "options")) else 1


def warn_unused(args: Namespace, names: str, unused: object = True, why: str = "") -> None:
    """Warn of each of the space-separated flags that was typed, if they are `unused`."""
    for name in names.split():
        if unused and name in args.typed:
            log.warn(f"{args.typed[name]} does nothing {why}".strip())


def settle(args: Namespace, **values: object) -> None:
    """Give these values to the flags that a preset has left at `auto`."""
    settled = {name: value for name, value in values.items() if getattr(args, name) == "auto"}
    vars(args).update(settled)
    if settled:
        log.info(f"chosen from the data: {log.fields(settled)}")


def inherit(args: Namespace, settings: Mapping[str, Any]) -> None:
    """Flags that were not typed take a stored run's values, so that it keeps its own recipe."""
    for name, value in settings.items():
        if name not in args.typed and args.affects.get(name, "nothing") != "nothing":
            setattr(args, name, value)


def program(trainer: str) -> str:
    """How this command was started, for messages that suggest another."""
    started = Path(sys.argv[0])
    if trainer not in (started.stem, getattr(sys.modules["__main__"], "TRAINER", None)):  # a copy may be renamed
        return f"python {trainer}.py"
    return f"python {shlex.quote(str(started))}" if started.suffix == ".py" else started.name


def command(body: Callable[[Sequence[str] | None], None]) -> Callable[..., int]:
    """Make `body` a main function: signals ask it to stop, and a Failure becomes one message and an exit status."""

    @functools.wraps(body)
    def main(argv: Sequence[str] | None = None) -> int:
        with stop.on_signals(), ranks.launched():
            try:
                body(argv)
            except Failure as failure:
                say = log.info if failure.status in (0, Stopped.status) else log.error
                say(str(failure))
                return failure.status
            except OSError as error:  # a failed write is a WriteError by now
                if not error.filename:
                    raise
                log.error(f"cannot read {error.filename}: {error.strerror}")
                return InputError.status
            except (MemoryError, RuntimeError) as error:
                if ranks.count() > 1 and re.search("[Cc]onnection (closed|reset)|Broken pipe", str(error)):
                    log.error("another rank has ended. If it was killed, the same command continues the run")
                    return Failure.status
                if isinstance(error, RuntimeError) and not re.search(
                    "out of memory|allocate memory|size calculation overflowed", str(error)
                ):
                    raise
                log.error(
                    "out of memory. Give the job more, or use a smaller batch or model; after training, --blend false"
                )
                return InputError.status
            finally:
                log.reset()
        return 0

    return main
