"""A text classifier: fine-tunes a Hugging Face encoder on CSV files with the columns `text` and `label`."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import steptrain


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


class Tickets(steptrain.Recipe):
    def build_datasets(self) -> dict[str, Any]:
        splits = {name: read_rows(path) for name, path in self.files.items()}
        self.labels = sorted({row["label"] for row in splits["train"]})
        self.tokenizer = AutoTokenizer.from_pretrained(self.args["model"])
        return splits

    def build_model(self) -> Any:
        names = dict(enumerate(self.labels))
        return AutoModelForSequenceClassification.from_pretrained(self.args["model"], id2label=names)

    def encode(self, texts: list[str]) -> dict[str, torch.Tensor]:
        return dict(self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))

    def collate(self, rows: list[dict[str, str]]) -> dict[str, torch.Tensor]:
        labels = torch.tensor([self.labels.index(row["label"]) for row in rows])
        return self.encode([row["text"] for row in rows]) | {"labels": labels}

    def loss(self, model: Any, batch: Any) -> Any:
        output = model(**batch)
        return {"loss": output.loss, "confidence": output.logits.softmax(1).amax(1).mean()}

    def collect(self, model: Any, batch: Any) -> dict[str, Any]:
        """From these two come macro F1, balanced accuracy and AUC, over the whole split."""
        return {"labels": batch["labels"], "scores": model(**batch).logits}

    def predict(self, model: Any, paths: list[Path]) -> Iterator[dict[str, Any]]:
        for path in paths:
            for row in read_rows(path):
                confidence, label = model(**self.encode([row["text"]])).logits[0].softmax(0).max(0)
                yield {"text": row["text"], "label": self.labels[label], "confidence": confidence.item()}

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
