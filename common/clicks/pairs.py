"""The files that say which pairs of fields a search has kept."""

import io
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

import numpy as np

from common import files
from common.clicks.encoder import Encoder, field_names
from common.tables import predictions


def write_pairs(folder: Path, encoder: Encoder, columns: Mapping[str, np.ndarray], ranking: np.ndarray) -> None:
    """comb_mask.npy and pairs.csv. Each column, such as "kept", has a value for the pairs (0, 1), (0, 2), ..."""
    content = io.BytesIO()
    np.save(content, columns["kept"])  # given a real file, it can miss a full disk
    with files.atomic(folder / "comb_mask.npy") as file:
        file.write(content.getvalue())
    names = np.array(list(combinations(field_names(encoder), 2)), object).reshape(-1, 2)
    table = {"field_1": names[:, 0], "field_2": names[:, 1], **columns}
    ranked = {name: column[ranking] for name, column in table.items()}
    predictions.write(folder / "pairs.csv", [{"rank": range(1, len(ranking) + 1), **ranked}])
