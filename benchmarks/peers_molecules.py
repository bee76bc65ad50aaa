"""What users would pick for molecules: trees on RDKit's descriptors and Morgan fingerprints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from rdkit import Chem, RDLogger
from rdkit.Chem import Descriptors, rdFingerprintGenerator
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import roc_auc_score


def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and the targets of a table whose first column is the SMILES."""
    RDLogger.DisableLog("rdApp.*")
    frame = pd.read_csv(path)
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)
    x = []
    y = []
    for smiles, *labels in frame.itertuples(index=False):
        molecule = Chem.MolFromSmiles(smiles)
        if molecule:
            descriptors = Descriptors.CalcMolDescriptors(molecule, missingVal=0).values()
            x.append([*descriptors, *morgan.GetCountFingerprintAsNumPy(molecule)])
            y.append(labels)
    return np.nan_to_num(np.array(x, float)).clip(-1e30, 1e30), np.array(y)


def score(train: Path, test: Path, classifier: Callable[[], Any], regressor: Callable[[], Any]) -> dict[str, float]:
    x, y = read(train)
    test_x, test_y = read(test)
    if len(np.unique(y)) > 2:
        errors = regressor().fit(x, y[:, 0]).predict(test_x) - test_y[:, 0]
        return {"rmse": np.square(errors).mean() ** 0.5}
    chances = [classifier().fit(x, labels).predict_proba(test_x)[:, 1] for labels in y.T]
    return {"auc": float(np.mean(list(map(roc_auc_score, test_y.T, chances))))}


def random_forest(train: Path, test: Path, seed: int) -> dict[str, float]:
    return score(
        train,
        test,
        lambda: RandomForestClassifier(500, random_state=seed),
        lambda: RandomForestRegressor(500, max_features=0.3, random_state=seed),
    )


def light_gbm(train: Path, test: Path, seed: int) -> dict[str, float]:
    settings = {"n_estimators": 300, "learning_rate": 0.03, "colsample_bytree": 0.5, "verbose": -1, "seed": seed}
    return score(train, test, lambda: lightgbm.LGBMClassifier(**settings), lambda: lightgbm.LGBMRegressor(**settings))
