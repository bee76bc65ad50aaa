"""What a checkout offers to other programs, as sorted lines. `python tests/surface.py FOLDER` prints them."""

import argparse
import importlib
import inspect
import sys
from functools import cached_property
from pathlib import Path
from unittest import mock


class Captured(BaseException):
    pass


def parser_of(script):
    """The parser that the script's main would use."""

    def capture(parser, *_):
        raise Captured(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", capture):
        try:
            script.main([])
        except Captured as captured:
            return captured.args[0]


def flag_lines(script):
    for action in parser_of(script)._actions:
        for spelling in action.option_strings or [action.dest]:
            flag = f"{script.__name__} {spelling}"
            yield f"{flag} dest={action.dest} nargs={action.nargs} default={action.default!r}"
            for choice in action.choices or ():
                yield f"{flag} choice={choice}"


def parameter_lines(name, function):
    """A line for each parameter, so that a later release may add optional ones at the end."""
    try:
        parameters = list(inspect.signature(function, follow_wrapped=not name.endswith(".main")).parameters.values())
    except ValueError:  # an exception, whose constructor is built in
        return
    required = []
    for position, parameter in enumerate(parameters):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}({parameter.kind.description})"
        elif parameter.default is parameter.empty:
            required.append(parameter.name)
            yield f"{name}({place}: {parameter.name})"
        else:
            yield f"{name}({place}: {parameter.name}={parameter.default!r:.60})"
    yield f"{name} requires {', '.join(required) or 'nothing'}"


def member_lines(name, kind):
    """The methods and properties that the project's own classes define."""
    for base in kind.__mro__:
        if not base.__module__.startswith(("common", "train_")):
            continue
        for member, value in vars(base).items():
            if member.startswith("_") and member not in ("__call__", "__getitem__", "__len__", "__enter__"):
                continue
            if isinstance(value, property | cached_property):
                yield f"{name}.{member}"
            elif inspect.isfunction(value) or isinstance(value, staticmethod):
                yield from parameter_lines(f"{name}.{member}", getattr(kind, member))


def lines_of(module_name):
    module = importlib.import_module(module_name)
    lines = set() if module_name.startswith("common") else set(flag_lines(module))
    for public in module.__all__:
        name = f"{module_name}.{public}"
        value = getattr(module, public)
        lines.add(name)
        if inspect.isfunction(value) or inspect.isclass(value):
            lines.update(parameter_lines(name, value))
        if inspect.isclass(value):
            lines.update(member_lines(name, value))
    return lines


if __name__ == "__main__":
    root = Path(sys.argv[1])
    sys.path.insert(0, str(root))
    for path in sorted([*root.glob("*.py"), *root.glob("common/**/[!_]*.py")]):
        for line in sorted(lines_of(".".join(path.relative_to(root).with_suffix("").parts))):
            print(line)
