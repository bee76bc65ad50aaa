"""How far to trust a prediction: the similarity to the nearest training graph, and for regression a deviation."""

from typing import Any

import numpy as np
from torch import Tensor

from common.graphs.arrays import Graphs
from common.graphs.batches import Encoded
from common.graphs.fingerprints import library_of, nearest_similarity

# A dict, since it is stored in checkpoints: the "library" of the training graphs, and for regression each target's
# "scales", in deviations of its labels.
Trust = dict[str, Any]

MAX_GRAPHS = 100_000
LEAST_LABELS = 19  # fewer cannot show where 95% of the errors end
Z_95 = 1.959964


def _strangeness(similarity: np.ndarray) -> np.ndarray:
    """(N, 1). The error is taken to be three times as large with nothing in common as with everything."""
    return 1.5 - similarity[:, None]


def fit_trust(train: Graphs, valid: Encoded | None, outputs: Tensor | None) -> Trust:
    """The scales are such that 95% of the validation labels lie within 1.96 deviations (split conformal prediction)."""
    trust: Trust = {"library": library_of(train)}
    if not valid or outputs is None or valid.encoder["classes"]:
        return trust
    similarity = nearest_similarity(valid.graphs, trust["library"])
    ratios = (outputs - valid.targets).abs().numpy() / _strangeness(similarity)
    scales = []
    for column in ratios.T:
        known = np.sort(column[~np.isnan(column)])
        place = int(np.ceil(0.95 * (len(known) + 1))) - 1
        scales.append(float(known[place]) / Z_95 if len(known) >= LEAST_LABELS else np.nan)
    return trust | {"scales": scales}


def trust_columns(trust: Trust, data: Encoded) -> dict[str, np.ndarray]:
    """Those of the prediction file."""
    similarity = nearest_similarity(data.graphs, trust["library"])
    columns = {"similarity": similarity}
    if "scales" in trust:
        targets = data.encoder["header"]["targets"]
        deviations = _strangeness(similarity) * trust["scales"] * data.encoder["deviation"]
        for target, column in zip(targets, deviations.T, strict=True):
            columns[f"std_{target}" if len(targets) > 1 else "std"] = column.astype(np.float32)
    return columns


def coverage(trust: Trust, data: Encoded, outputs: Tensor) -> dict[str, float]:
    """The share of the labels that lie within 1.96 deviations, if there are both."""
    if "scales" not in trust:
        return {}
    deviations = _strangeness(nearest_similarity(data.graphs, trust["library"])) * trust["scales"]
    margins = Z_95 * deviations - (outputs - data.targets).abs().numpy()
    margins = margins[~np.isnan(margins)]
    return {"coverage": float((margins >= 0).mean())} if len(margins) else {}
