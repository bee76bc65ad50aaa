"""What the parsers of all six originals have alike."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from common import cli

PRESETS = ("upstream", "paper")


class UpstreamParser(cli.Parser):
    """A script makes its original's `Reports` only under `args.upstream_reports`.

    Upstream's presets turn that on, and so do the `reporting_flags`, which would do nothing without it.
    """

    reporting_flags: Sequence[str] = ()

    def __init__(self, trainer: str, doc: str | None, presets: Mapping[str, Any], *others: Any) -> None:
        super().__init__(trainer, doc, presets, *others)
        add = self.group("machine and reports", affects="later")
        add("--upstream_reports", **cli.OFF, help="Write upstream's log lines and files too, as its presets do.")

    def apply_preset(self, args: Namespace, implied: str | None = None) -> None:
        super().apply_preset(args, implied)
        asking = [name for name in self.reporting_flags if name in args.typed and getattr(args, name)]
        if asking or (args.preset in PRESETS and "upstream_reports" not in args.typed):
            self.turn_reports_on(args)

    def turn_reports_on(self, args: Namespace) -> None:
        args.upstream_reports = True
        args.typed["upstream_reports"] = "--upstream_reports"  # so that a resumed run does not take it back
