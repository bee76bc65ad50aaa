"""Bringing a checkpoint of an earlier release up to date as it is loaded. No other code knows of earlier formats."""

import csv
from typing import Any

import torch

FORMAT_VERSION = 3
RELEASE = "0.3.0"

# Flags that runs of format 1 may lack, with the values that give their recipe.
CLICK_FLAGS = {"peaks_apart": False, "catch_up": 0, "usual_share": 0.5, "stack": False}
NEWER_FLAGS: dict[str, dict[str, Any]] = {
    "train_autoencoder": {"counts": False, "sparse": True, "cosine": 0.0},
    "train_ads_mlp": CLICK_FLAGS,
    "train_autofis": CLICK_FLAGS | {"validate_pairs": False},
    "train_textnas": {"encoder": None, "patience": 0, "cosine": 0.0, "best_by": "accuracy"},
    "train_graph": {"keep": "best", "trust": False},
    "train_gp": {"seasons": False},
}
RENAMED = {  # the keys of encoders, partners and a run's state before format 3
    "learnt": "seen_rows",
    "learned": "is_trained",
    "kept back": "is_kept_back",
    "sharpnesses": "calibration",
    "mean effects": "mean_effects",
    "left out": "left_out",
}
# Format 1 has the lines of metrics.csv without their header. These columns stand between "step" and "seconds".
METRICS = {
    "train_autoencoder": "epoch lr train_rmse valid_rmse",
    "interactions": "epoch lr train_loss valid_recall valid_ndcg",
    "train_ads_mlp": "epoch examples lr loss train_logloss valid_logloss train_auc valid_auc train_ne valid_ne "
    "train_calibration valid_calibration density",
    "train_autofis": "stage epoch lr train_logloss valid_logloss train_auc valid_auc pairs",
    "train_textnas": "epoch lr train_loss valid_loss train_accuracy valid_accuracy valid_macro_f1",
    "train_graph": "epoch lr train_loss valid_mae valid_rmse valid_mse",
    "graph classes": "epoch lr train_loss valid_logloss valid_auc valid_accuracy",
    "train_gp": "epoch lr train_nmll valid_nmll valid_wins valid_nmll_2",
}


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """A best.pt, a checkpoint.pt or a snapshot, in today's format."""
    if saved["format_version"] == 1 and "settings" in saved:
        saved["settings"] = {"blend": False} | NEWER_FLAGS.get(saved["trainer"], {}) | saved["settings"]
        for partner in filter(None, [saved.get("partner"), saved.setdefault("final", {}).get("partner")]):
            partner.setdefault("sharpnesses", [partner.pop("sharpness", 1.0), 1.0])
        if saved["trainer"] == "train_textnas":  # the first runs lack these. Their classes are all real labels
            schema = saved["encoders"]["schema"]
            schema.setdefault("label_rules", {"not_missing": schema["classes"], "two_labels": False})
            schema.setdefault("more_text", [])
        if "optimizers" in saved:
            _upgrade_progress(saved)
    if saved["format_version"] < 3 and "settings" in saved:
        _upgrade_records(saved)
    return saved | {"format_version": FORMAT_VERSION}


def _upgrade_progress(saved: dict[str, Any]) -> None:
    """What only a resume needs."""
    trainer = saved["trainer"]
    state = saved["state"]
    layout = trainer
    if trainer == "train_autoencoder" and saved["encoders"]["schema"]["implicit"]:
        layout = "interactions"
    if trainer == "train_graph" and saved["encoders"]["classes"]:
        layout = "graph classes"
    columns = ["step", *METRICS.get(layout, "valid_rmse").split(), "seconds"]  # the default is the minimal trainer's
    saved["metrics"] = list(csv.DictReader(saved["metrics"], columns))
    saved["validated"] = max((int(row["step"]) for row in saved["metrics"]), default=-1)

    if trainer == "train_ads_mlp":  # plain SGD had no optimizer
        saved["optimizers"] = saved["optimizers"] or [{}]

    if "tally" in state:
        state["tally"]["examples"] = int(state["tally"].pop("plain")[0])

    losses = state.get("stats", state).get("train_loss", [])[state.get("validated", 0) :]  # the graphs' or the GP's
    losses = state.pop("losses", losses)  # the autoencoder's
    name = "train_nmll" if trainer == "train_gp" else "train_loss"
    saved["sums"] = {name: [sum(losses), len(losses)]} if losses else {}

    if trainer == "train_textnas":
        loss, right, texts = state.pop("sums", [0, 0, 0])
        saved["sums"] = {"train_loss": [loss, texts], "train_accuracy": [right, texts]} if texts else {}


def _upgrade_records(saved: dict[str, Any]) -> None:
    """From format 2 to format 3."""
    trainer = saved["trainer"]
    encoders = saved["encoders"]
    state = saved.get("state", {})
    final = saved.get("final", {})
    every_encoder = [encoders, final.get("encoders", {}), state.get("source", {}).get("encoders", {})]
    partners = [holder.get("partner", {}) for holder in (saved, final, *every_encoder)]
    for record in (state, *every_encoder, *partners):
        for name in RENAMED.keys() & record.keys():
            record[RENAMED[name]] = record.pop(name)

    if "optimizers" in saved:
        saved["pieces"] = {}
    for partner in partners:
        if "groups" in partner:  # of clicks
            partner["counts"] = torch.ones_like(partner["effects"])
            partner["count_slopes"] = torch.zeros(len(partner["groups"]))
        if "inverse" in partner:  # of ratings
            partner["exponent"] = 0.15
    if trainer == "train_autofis":
        for own in filter(None, every_encoder):
            own.setdefault("pair_factor", 1)
        encoders["first_step"] = state.get("start", 0)
    if trainer == "train_autoencoder":
        saved["settings"] |= {"negatives": 0, "ease_exponent": 0.15}
    if trainer == "train_graph":
        encoders["merges_twins"] = True
        state["stats"] = {name: state.pop(name, []) for name in ("train_loss", "val_loss")}
    if trainer in ("train_graph", "train_gp") and saved["settings"]["patience"] == 0:
        saved["settings"]["upstream_reports"] = True  # which hold the losses for upstream's rule of stopping
