"""LoRA on a causal language model, from JSON Lines with the keys `prompt` and `answer`. Only answers are learnt."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import steptrain

IGNORED = -100


class JsonLines(IterableDataset[dict[str, str]]):
    """Reads a file of any size in order. Its state lets a resumed run seek to its place."""

    def __init__(self, path: Path) -> None:
        self.path, self.offset = path, 0

    def __iter__(self) -> Iterator[dict[str, str]]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                self.offset += len(line)
                yield json.loads(line)
        self.offset = 0

    def state_dict(self) -> dict[str, int]:
        return {"offset": self.offset}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.offset = state["offset"]


class Lora(steptrain.Recipe):
    def build_datasets(self) -> dict[str, Any]:
        self.tokenizer = AutoTokenizer.from_pretrained(self.args["model"])
        return {name: JsonLines(path) for name, path in self.files.items()}

    def build_model(self) -> Any:
        rank = self.args["rank"]
        config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, fan_in_fan_out=True)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(self.args["model"]), config)

    def collate(self, rows: list[dict[str, str]]) -> dict[str, torch.Tensor]:
        ids, labels = [], []
        for row in rows:
            prompt = self.tokenizer.encode(row["prompt"] + "\n")
            answer = [*self.tokenizer.encode(row["answer"]), self.tokenizer.eos_token_id]
            ids.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([IGNORED] * len(prompt) + answer))
        return {
            "input_ids": pad_sequence(ids, batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }

    def loss(self, model: Any, batch: Any) -> Any:
        return model(**batch).loss

    def loss_weight(self, batch: Any) -> Any:
        """The loss is a mean over the answers' tokens, so micro-batches count by those, and not by their rows."""
        return (batch["labels"] != IGNORED).sum()

    def after_update(self, model: Any) -> None:
        learnt = [weight for name, weight in model.named_parameters() if "lora_B" in name]
        self.log("adapter_norm", torch.cat(learnt).norm())

    def predict(self, model: Any, paths: list[Path]) -> Iterator[dict[str, str]]:
        for path in paths:
            for row in JsonLines(path):
                prompt = self.tokenizer(row["prompt"] + "\n", return_tensors="pt")
                ids = model.generate(**prompt, max_new_tokens=20, pad_token_id=self.tokenizer.eos_token_id)
                answer = self.tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
                yield {"prompt": row["prompt"], "answer": answer}

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)  # the adapter alone
