"""Writing an autoencoder as ONNX."""

import contextlib
import io
import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import files, log
from common.errors import require
from common.ratings.data import Data

MAX_WEIGHTS = 500_000_000


def export_onnx(path: Path, model: Any, data: Data, major: str) -> None:
    """One (batch, N) input, with the columns' ids in the metadata. Checked in onnxruntime if that is installed."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        log.info("model.onnx is skipped; it needs: pip install onnx onnxscript")
        return
    if sum(parameter.numel() for parameter in model.parameters()) > MAX_WEIGHTS:
        log.warn("model.onnx is skipped: the format is limited to 2 GB")
        return
    ids = data.column_ids(major)
    example = np.resize(data.known.values[: 3 * len(ids)], (3, len(ids)))
    inputs = {"ratings": torch.from_numpy(example)}
    if model.centred and not data.known.values.all():  # 0 is a rating here, and cannot stand for "unrated"
        inputs["rated"] = torch.ones(example.shape)

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        program: Any = torch.onnx.export(
            model.cpu(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["predictions"],
            dynamic_shapes=[{0: torch.export.Dim("batch")}] * len(inputs),
            dynamo=True,
        )
    program.model.metadata_props["columns"] = json.dumps(ids)
    exported = program.model_proto.SerializeToString()
    if find_spec("onnxruntime"):
        _check(exported, model, inputs)
    with files.atomic(path) as file:
        file.write(exported)
    log.info(f"wrote {path}, which holds the network alone")


@torch.no_grad()
def _check(exported: bytes, model: Any, inputs: dict[str, Tensor]) -> None:
    """On another batch size than the export's."""
    session = require("onnxruntime", "checking model.onnx").InferenceSession(exported)
    smaller = {name: tensor[:2] for name, tensor in inputs.items()}
    (found,) = session.run(None, {name: tensor.numpy() for name, tensor in smaller.items()})
    expected = model(*smaller.values()).numpy()
    if abs(found - expected).max() > 1e-3 * max(1, abs(expected).max()):
        log.warn("model.onnx gives other outputs in onnxruntime than the model does")
