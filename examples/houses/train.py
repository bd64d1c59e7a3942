"""Regression on a table with categories and missing values, which pandas reads and scikit-learn prepares."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.utils.data import TensorDataset

import steptrain

NUMBERS, CATEGORIES, TARGET = ["area", "rooms", "age"], ["district", "heating"], "price"


def read_table(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=dict.fromkeys(CATEGORIES, str))


class Houses(steptrain.Recipe):
    def build_datasets(self) -> dict[str, Any]:
        rest, test = train_test_split(read_table(self.files["houses"]), test_size=0.15, random_state=0)
        train, validation = train_test_split(rest, test_size=0.15, random_state=0)
        # Fitted on the training rows alone, and again whenever the recipe is built, so nothing is pickled.
        self.encoder = make_column_transformer(
            (make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler()), NUMBERS),
            (OneHotEncoder(handle_unknown="ignore", sparse_output=False), CATEGORIES),
        ).fit(train)
        self.mean, self.spread = train[TARGET].mean(), train[TARGET].std()
        return {
            name: TensorDataset(self.encode(rows), torch.tensor(rows[TARGET].to_numpy("float32")))
            for name, rows in {"train": train, "validation": validation, "test": test}.items()
        }

    def encode(self, rows: pd.DataFrame) -> torch.Tensor:
        return torch.tensor(self.encoder.transform(rows), dtype=torch.float32)

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(len(self.encoder.get_feature_names_out()), 32), nn.ReLU(), nn.Linear(32, 1))

    def prices(self, model: nn.Module, features: torch.Tensor) -> Any:
        return model(features)[:, 0] * self.spread + self.mean

    def loss(self, model: nn.Module, batch: Any) -> Any:
        features, prices = batch
        errors = self.prices(model, features) - prices
        return {"loss": (errors / self.spread).square().mean(), "bias": errors.mean()}

    def collect(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        features, prices = batch
        return {"true": prices, "predicted": self.prices(model, features)}

    def reduce(self, collected: Any) -> dict[str, float]:
        pair = collected["true"], collected["predicted"]
        return {"mae": mean_absolute_error(*pair), "r2": r2_score(*pair)}

    def predict(self, model: nn.Module, paths: list[Path]) -> Iterator[dict[str, Any]]:
        for path in paths:
            for row, price in enumerate(self.prices(model, self.encode(read_table(path))).tolist(), 1):
                yield {"file": path.name, "row": row, "price": round(price)}
