"""The examples that use other libraries resume exactly after a kill, predict, and export what those libraries load."""

import csv
import json
import runpy
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, try_to_load_from_cache

from steptrain.spec import merge
from steptrain.spec.files import read_spec_file
from steptrain.training.inference.export import export_folder
from steptrain.training.inference.predict import predict
from steptrain.training.inference.trained import Trained
from steptrain.training.loop import Loop
from tests.support.rig import Killed, Rig
from tests.support.shelf import Shelf

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(constants, name, True)


def skip_unless_cached(model):
    if not all(isinstance(try_to_load_from_cache(model, name), str) for name in MODEL_FILES):
        pytest.skip(f"needs the model in Hugging Face's cache: hf download {model} {' '.join(MODEL_FILES)}")


@pytest.fixture
def survivor(folder, monkeypatch):
    """Trains an example undisturbed, and killed in its first epoch. Checks that they agree, and returns the second."""

    def train(name, changes, *, checkpoint_at, lines=None):
        shelf, source = Shelf(folder), EXAMPLES / name
        spec = merge(read_spec_file(source / f"{name}.yaml"), changes | {"resources": {"threads": 1}})
        spec["code"] = shelf.bundle({"train.py": source / "train.py"})
        for key, file in spec["files"].items():
            head = (source / file).read_bytes().splitlines(keepends=True)[:lines]
            spec["files"][key] = shelf.bundle({file: b"".join(head)}, single=True)
        expected = Rig(folder, merge(spec, {"checkpoint": {"every_seconds": None}}), allow_code=True).finish()

        kills, step_optimizers = [], Loop._step_optimizers

        def step_then_die_once(loop):
            step_optimizers(loop)
            if loop.cursor.batch == checkpoint_at + 1 and not kills:
                kills.append(loop.cursor.epoch)
                raise Killed

        monkeypatch.setattr(Loop, "_step_optimizers", step_then_die_once)
        checkpoint = {"every_seconds": None, "every_batches": checkpoint_at}
        rig = Rig(folder, merge(spec, {"checkpoint": checkpoint}), allow_code=True)
        assert rig.finish() == expected
        assert kills == [0]
        assert f"starts from checkpoint g1-b{checkpoint_at}-" in rig.log()
        assert rig.view().exactness.status == "verified"
        assert rig.view().warnings == []
        return rig, Trained(rig.model_state(), shelf.fetch)

    return train


def was_logged(rig, name):
    return rig.metrics("epoch")[0]["logged"][name] is not None


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_text_classifier_from_a_csv(survivor, tmp_path):
    skip_unless_cached(MINILM)
    from sklearn.metrics import f1_score
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    rig, trained = survivor("tickets", {"epochs": 1}, checkpoint_at=3)
    assert was_logged(rig, "confidence")

    rows = read_rows(EXAMPLES / "tickets/test.csv")
    predictions = list(predict(trained, [EXAMPLES / "tickets/test.csv"]))
    labels = [each["label"] for each in predictions]
    f1 = f1_score([row["label"] for row in rows], labels, average="macro")
    assert rig.view().result.metrics["test"]["f1"] == pytest.approx(f1)

    export_folder(trained, out := tmp_path / "exported")
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    scores = model(**tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")).logits.softmax(1)
    assert [model.config.id2label[index] for index in scores.argmax(1).tolist()] == labels
    assert scores.amax(1).tolist() == pytest.approx([each["confidence"] for each in predictions], abs=1e-5)


def test_lora_from_a_stream(survivor, tmp_path):
    skip_unless_cached(GPT2)
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    changes = {"batches": 4, "batch_size": 2, "micro_batch_size": 1}
    rig, trained = survivor("lora", changes, checkpoint_at=2, lines=8)
    assert was_logged(rig, "adapter_norm")

    rows = (EXAMPLES / "lora/test.jsonl").read_text().splitlines()
    stream = runpy.run_path(str(EXAMPLES / "lora/train.py"))["JsonLines"](EXAMPLES / "lora/test.jsonl")
    assert [*stream, *stream] == [json.loads(row) for row in rows] * 2  # each epoch begins it again
    (tmp_path / "new.jsonl").write_text(rows[0])
    (prediction,) = predict(trained, [tmp_path / "new.jsonl"])

    files = export_folder(trained, out := tmp_path / "exported")
    assert {file.name for file in files} - {"README.md"} == {"adapter_config.json", "adapter_model.safetensors"}
    assert sum(file.stat().st_size for file in files) < 1_000_000
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(GPT2), out)
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    prompt = tokenizer(json.loads(rows[0])["prompt"] + "\n", return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt.input_ids.shape[1] :]
    assert prediction["answer"] == tokenizer.decode(answer, skip_special_tokens=True)

    # The exported adapter has the run's test loss, as a mean over all the answers' tokens.
    losses = []
    for row in map(json.loads, rows):
        start = tokenizer.encode(row["prompt"] + "\n")
        ids = torch.tensor([start + tokenizer.encode(row["answer"] + tokenizer.eos_token)])
        scores = model(ids).logits[0, len(start) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(scores, ids[0, len(start) :], reduction="none").tolist()
    assert rig.view().result.metrics["test"]["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)


def test_a_table_with_categories_and_missing_values(survivor, tmp_path):
    from sklearn.model_selection import train_test_split

    rig, trained = survivor("houses", {"epochs": 5}, checkpoint_at=9)
    assert was_logged(rig, "bias")
    assert rig.view().result.metrics["test"]["r2"] > 0.9

    prices = [float(row["price"]) for row in read_rows(EXAMPLES / "houses/houses.csv")]
    predictions = predict(trained, [EXAMPLES / "houses/houses.csv"])
    errors = [abs(each["price"] - price) for each, price in zip(predictions, prices, strict=True)]
    _, held_out = train_test_split(errors, test_size=0.15, random_state=0)
    mae = sum(held_out) / len(held_out)
    assert rig.view().result.metrics["test"]["mae"] == pytest.approx(mae, abs=1)  # predict rounds

    # No price, an unknown district, and columns that are wholly empty.
    (tmp_path / "new.csv").write_text("area,rooms,age,district,heating\n50,,,island,\n150,,,island,\n")
    small, large = predict(trained, [tmp_path / "new.csv"])
    assert 0 < small["price"] < large["price"]
