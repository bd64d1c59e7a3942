"""Predictions use training's preprocessing, and come back in the user's own labels."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from steptrain.cli.results import Predictions
from steptrain.data.builtin.loading import load_builtin
from steptrain.errors import InputError
from tests.support.photos import noise, save

WITHOUT_STEPTRAIN = """
import sys
sys.modules["steptrain"] = sys.modules["torch"] = None
import onnxruntime
onnxruntime.disable_telemetry_events()
"""


def predictions(run, *paths):
    return [tuple(row.values()) for row in run.predict(paths)]


def by_the_documented_script(model, files):
    page = (Path(__file__).parents[3] / "docs/results.md").read_text(encoding="utf-8")
    script = re.search(r"(?s)without steptrain\s+```python\n(.*?)```", page)[1]
    command = [sys.executable, "-c", WITHOUT_STEPTRAIN + script, model, *files]
    printed = subprocess.check_output(command, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["photo_run", "digits_run"])
def test_onnxruntime_and_the_description_agree_with_predict(request, desk, tmp_path, name):
    run = request.getfixturevalue(name)
    sizes = [(8, 8), (28, 28), (40, 23), (9, 31)]
    files = [str(save(noise(100 + n, size), tmp_path / f"new/{n}.png")) for n, size in enumerate(sizes * 2)]
    ours = desk.json("predict", run.id, str(tmp_path / "new"))  # while net.py prints in three ways
    theirs = by_the_documented_script(run.export(tmp_path / "model.onnx"), files)
    assert len({row["confidence"] for row in ours}) == len(files)
    assert ours == [
        {"input": file, "label": label, "confidence": pytest.approx(confidence, abs=1e-4)}
        for file, (label, confidence) in zip(files, theirs, strict=True)
    ]


@pytest.mark.slow
def test_a_photo_with_an_exif_orientation_matches_its_upright_twin(photo_run, tmp_path):
    upright, exif = noise(7, (12, 20)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = upright.transpose(Image.Transpose.ROTATE_90)
    files = save(upright, tmp_path / "a.png"), save(sideways, tmp_path / "b.png", exif=exif)
    twin, tagged, untagged = predictions(photo_run, *files, save(sideways, tmp_path / "c.png"))
    assert tagged[1:] == pytest.approx(twin[1:], abs=2e-6)
    assert untagged[1:] != pytest.approx(twin[1:], abs=1e-4)


@pytest.mark.slow
def test_kaggles_unlabelled_test_csv_scores_as_the_test_split_did(desk, digits_run, tmp_path):
    test = load_builtin("mnist-sample", tmp_path).test
    header = ",".join(f"pixel{n}" for n in range(784))
    np.savetxt(tmp_path / "test.csv", test.inputs.reshape(-1, 784), "%d", ",", header=header, comments="")
    stdout, _ = desk.type("predict", digits_run.id, str(tmp_path / "test.csv"), "-o", str(tmp_path / "labels.csv"))
    with (tmp_path / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (stdout, rows[0]["input"]) == ("", "test.csv line 2")
    assert np.mean([int(row["label"]) for row in rows] == test.labels) == pytest.approx(digits_run.result["accuracy"])


@pytest.mark.slow
def test_every_unreadable_input_is_named_and_nothing_is_written(desk, photo_run, tmp_path):
    whole = save(noise(1, (64, 64)), tmp_path / "good.jpg").read_bytes()
    (tmp_path / "half.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.png").touch()
    answer = desk.json("predict", photo_run.id, str(tmp_path), "-o", str(tmp_path / "labels.csv"), code=2)
    assert set(re.findall(r"\w+\.(?:jpg|png)", answer["error"]["message"])) == {"half.jpg", "empty.png"}
    assert not (tmp_path / "labels.csv").exists()


@pytest.mark.slow
def test_an_input_is_never_overwritten_by_its_predictions(desk, tmp_path):
    (table := tmp_path / "test.csv").write_text("1,2\n")
    assert "would be overwritten" in desk.type("predict", "any", str(table), "-o", str(table), code=2)[1]


@pytest.mark.slow
def test_a_recipe_with_its_own_data_is_sent_to_load_model(letters_run, desk):
    with pytest.raises(InputError, match="load_model"):
        predictions(letters_run, desk.folder / "text.txt")


def test_users_text_stays_text_in_a_spreadsheet_and_inert_in_a_terminal(tmp_path):
    risky = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =A1", "\t=A1", "\uff1dA1", "007", "1e5", "3/4"]
    harmless = ["猫", 'a;=b,"c"\n', "\x1b[2J", "7.png", -1]
    with (tmp_path / "spool").open("w+", encoding="ascii") as spool:
        spooled = Predictions(spool)
        for text in (*risky, *harmless):
            spooled.add({"input": str(text), "label": text, "confidence": 0.5})
        spooled.write_csv(tmp_path / "labels.csv")
        table, as_json = "".join(spooled.as_text()), json.loads("".join(spooled.as_json()))
    with (tmp_path / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == [f"'{text}" for text in risky] + [*map(str, harmless)]
    assert rows[0]["input"] == "'=1+1"
    assert [row["label"] for row in as_json] == [*risky, *harmless]
    assert "\x1b" not in table
    assert table.splitlines()[1].split() == ["=1+1", "=1+1", "50.0%"]
    assert len(table.splitlines()) == len(rows) + 1
