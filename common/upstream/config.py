"""Upstream's YAML config files, as the flags that their keys stand for."""

from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from common import cli, log
from common.errors import InputError, require

MAX_ALIASES = 20  # each can multiply the size of what it names


def read(path: str) -> dict[str, Any]:
    """The file's values by dotted key."""
    yaml = require("yaml", "a config file", "pyyaml")
    try:
        content = Path(path).read_bytes()
        aliases = sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(content))
        if aliases > MAX_ALIASES:
            raise InputError(f"{path} has {aliases:,} aliases (*name), and the limit is {MAX_ALIASES}. Write them out")
        return dict(_flatten(yaml.safe_load(content)))
    except (AttributeError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} is not a YAML mapping of settings: {' '.join(str(error).split())}") from error


def _flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict) and prefix.count(".") < 2:
            yield from _flatten(value, f"{prefix}{key}.")
            continue
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise ValueError(f"{prefix}{key} is nested too deeply")
        yield f"{prefix}{key}", value


def by_last_name(sections: Mapping[str, str]) -> dict[str, str]:
    """From {"train.": "lr wd"} to {"train.lr": "lr", "train.wd": "wd"}: keys whose flag is their last name."""
    return {prefix + name: name for prefix, names in sections.items() for name in names.split()}


def apply(
    parser: cli.Parser, args: Namespace, values: Mapping[str, Any], flags: Mapping[str, str], idle: Collection[str]
) -> None:
    """Take a config file's values, unless the command line has set them.

    `flags` names each key's flag; `idle` keys are accepted, and do nothing.
    """
    for key in values:
        if key not in flags and key not in idle:
            raise InputError(f"unknown config key {key}; the keys are {', '.join(flags)}")
    ignored = [key for key in values if key in idle]
    if ignored:
        log.warn(f"these keys do nothing: {', '.join(ignored)}")
    words = []
    for key, value in values.items():
        if key in flags and value is not None:
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            words.append(f"--{flags[key]}={text}")
    config = parser.read(words)
    for name in config.typed.keys() - args.typed.keys():
        setattr(args, name, getattr(config, name))
    args.typed = config.typed | args.typed
