"""How well a network's kernels explain generated data sets."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common import log
from common.regression.batches import pieces
from common.regression.kernel import Kernel
from common.regression.process import nmll
from common.regression.sets import SEEN, UNSEEN, DataSet

WIN_MARGIN = 0.01
HEADLINE = ["nmll", "reference", "wins", "nmll_2", "wins_2"]


def is_win(found: Tensor, reference: Tensor) -> Tensor:
    """For each set, whether the NMLL that was found is about as low as the reference, or lower."""
    return found < reference + WIN_MARGIN


@dataclass(frozen=True)
class Scorer:
    """`cli.pick(Scorer, args)` fills these from the flags."""

    epsilon: float  # the noise variance of sets that have none of their own
    free_scale: bool
    is_val: bool  # whether to compare with optimised kernels, where the sets have them

    def compares_with_optimised(self, sets: Sequence[DataSet]) -> bool:
        """Upstream's generator stores copies of the generating kernel's NMLL as optimised ones. Those do not count."""
        return self.is_val and any(SEEN.optimised in one and one[SEEN.optimised] != one[SEEN.nmll] for one in sets)

    @torch.no_grad()
    def evaluate(self, model: nn.Module, sets: Sequence[DataSet]) -> dict[str, float]:
        """Means over the sets, with the model put in eval mode.

        `nmll` is under the predicted kernel, `orig` under the generating one, and `reference` under the optimised one
        if there is one, else again the generating one. `wins` is against the reference, and `orig_wins` against
        `orig`. Names that end in _2 are the same for the second function, which the network has not seen.
        """
        model.eval()
        device = next(model.parameters()).device
        use_optimised = self.compares_with_optimised(sets)
        sums: dict[str, float] = defaultdict(float)
        for piece in log.counted(list(pieces(sets, device)), "scoring"):
            stacked = piece.stacked
            kernel = Kernel(**model(stacked["X"], stacked["f"], piece.columns))
            noise = stacked.get("noise", self.epsilon)
            for keys, suffix in ((SEEN, ""), (UNSEEN, "_2")):
                found = nmll(kernel, stacked[keys.x], stacked[keys.f], noise, self.free_scale)
                generating = stacked[keys.nmll]
                reference = stacked[keys.optimised] if use_optimised else generating
                by_set = {
                    "nmll": found,
                    "orig": generating,
                    "reference": reference,
                    "wins": is_win(found, reference),
                    "orig_wins": is_win(found, generating),
                }
                for name, values in by_set.items():
                    sums[name + suffix] += float(values.double().sum())
        return {name: total / len(sets) for name, total in sums.items()}


def headline(scores: Mapping[str, float]) -> dict[str, float]:
    """The scores that go into summary.json."""
    return {name: scores[name] for name in HEADLINE if name in scores}


def baseline(sets: Sequence[DataSet]) -> dict[str, float]:
    """The NMLL under white noise of variance 1."""
    if not sets:
        return {}
    losses = []
    for one in sets:
        misfit = one["f"].square().mean()
        losses.append(float(misfit + math.log(2 * math.pi)) / 2)
    return {"nmll": sum(losses) / len(losses)}
