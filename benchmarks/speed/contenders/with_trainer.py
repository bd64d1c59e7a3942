"""The examples `lora` and `tickets` as scripts for Hugging Face's Trainer, with the same data and settings.

python -m benchmarks.speed.contenders.with_trainer lora|tickets BATCHES
"""

import contextlib
import csv
import json
import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoTokenizer, Trainer, TrainingArguments

EXAMPLES = Path(__file__).parents[3] / "examples"
SPLITS = ("train", "validation", "test")


def lora():
    from peft import LoraConfig, get_peft_model

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
    model = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), config)

    def encoded(row):
        prompt, answer = tokenizer.encode(row["prompt"] + "\n"), tokenizer.encode(row["answer"] + tokenizer.eos_token)
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    lines = {split: (EXAMPLES / "lora" / f"{split}.jsonl").read_text().splitlines() for split in SPLITS}
    data = {split: [encoded(json.loads(line)) for line in lines[split]] for split in SPLITS}
    return model, data, transformers.DataCollatorForSeq2Seq(tokenizer), {"learning_rate": 0.005, "max_grad_norm": 1}


def tickets():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3)
    lines = {split: (EXAMPLES / "tickets" / f"{split}.csv").read_text().splitlines() for split in SPLITS}
    rows = {split: list(csv.DictReader(lines[split])) for split in SPLITS}
    labels = sorted({row["label"] for row in rows["train"]})
    data = {
        split: [{**tokenizer(row["text"]), "label": labels.index(row["label"])} for row in rows[split]]
        for split in SPLITS
    }
    return model, data, transformers.DataCollatorWithPadding(tokenizer), {"learning_rate": 1e-4, "max_grad_norm": 0}


def main() -> None:
    torch.manual_seed(0)
    model, data, collate, settings = {"lora": lora, "tickets": tickets}[sys.argv[1]]()
    arguments = TrainingArguments(
        "checkpoints",
        max_steps=int(sys.argv[2]),
        per_device_train_batch_size=8,
        per_device_eval_batch_size=32,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        eval_strategy="epoch",
        save_steps=20,
        save_total_limit=2,
        disable_tqdm=True,
        report_to="none",
        use_cpu=True,
        **settings,
    )
    trainer = Trainer(model, arguments, collate, data["train"], data["validation"])
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train()
        loss = trainer.evaluate(data["test"])["eval_loss"]
    print(json.dumps({"loss": loss}))


if __name__ == "__main__":
    main()
