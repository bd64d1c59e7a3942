import base64
import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from steptrain.data.builtin.loading import load_builtin
from steptrain.errors import UnavailableError
from steptrain.runs import scores
from steptrain.runs.scores import MISTAKES, SAMPLES, Gallery, Pick, Report
from steptrain.store import open_store
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.work import thumbnails
from tests.support.rig import HookedStore, Rig, Tiny

DIGITS = {"data": {"source": "mnist-sample", "normalize": True}, "model": "mlp", "epochs": 1, "batch_size": 64}


@pytest.fixture
def store(tmp_path):
    return open_store({"STEPTRAIN_STORE": str(tmp_path / "store")})


def shown(rig):
    weights = rig.now.result.weights_sha256
    return scores.gallery_view(rig.run, weights, rig.run.read(Report, f"evaluations/{weights}"))


def finished(*arguments):
    rig = Rig(*arguments)
    rig.finish()
    return rig


def pixels(sample):
    return np.array(
        Image.open(io.BytesIO(base64.b64decode(sample.image.removeprefix("data:image/png;base64,")))).convert("RGB")
    )


def on_inputs(inputs, *last_layers):
    class Own(Recipe):
        def build_datasets(self):
            data = TensorDataset(inputs, torch.arange(len(inputs)) % 3)
            return {"train": data, "test": data}

        def build_model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(inputs[0].numel(), 3), *last_layers)

    return Own


def test_digits_are_shown_as_they_are_stored_and_from_every_class(store, tmp_path):
    found, test = shown(finished(store, DIGITS, Recipe)), load_builtin("mnist-sample", tmp_path, lambda: None).test
    assert [int(sample.label) for sample in found.samples] == sorted(2 * list(range(10)))
    places = [sample.index for sample in found.samples]
    assert max(places) - min(places) > len(test.labels) / 2
    for sample in [*found.samples, *found.mistakes]:
        assert int(sample.label) == test.labels[sample.index]
        assert np.array_equal(pixels(sample)[..., 0], test.inputs[sample.index, 0])


def test_the_mistakes_are_the_most_confident_wrong_answers(store):
    rig, recipe = finished(store, {"epochs": 1}), Tiny()
    model, test = recipe.build_model().eval(), recipe.build_datasets()["test"]
    model.load_state_dict(rig.weights())
    confidences, predictions = model(test.inputs).detach().softmax(1).max(1)
    wrong = [n for n in confidences.argsort(descending=True).tolist() if predictions[n] != test.labels[n]]
    assert len(wrong) > MISTAKES
    assert [(each.index, each.predicted, each.confidence, each.image) for each in shown(rig).mistakes] == [
        (n, predictions[n], pytest.approx(confidences[n].item(), abs=1e-5), None) for n in wrong[:MISTAKES]
    ]


def test_a_softmax_in_the_model_is_not_applied_twice(store):
    rig = finished(store, {"epochs": 1}, on_inputs(100 * torch.eye(24), nn.Softmax(1)))
    assert max(sample.confidence for sample in shown(rig).samples) > 0.9


def test_an_evaluation_cut_after_every_batch_shows_the_same(store):
    recipe = on_inputs(torch.rand(150, 3, 8, 8))
    whole, cut = (finished(store, {"epochs": 1} | more, recipe) for more in ({}, {"step": {"seconds": 1e-9}}))
    assert [name for name, _ in cut.calls].count("EvaluateActivity") == 5
    assert shown(cut) == shown(whole)
    assert all(sample.image for sample in shown(cut).mistakes)


@pytest.mark.parametrize("classes", [2, 7, 300])
def test_parts_of_a_split_merge_to_the_same_in_any_order(classes):
    chance = random.Random(classes)
    labels = [min(chance.randrange(classes), chance.randrange(classes)) for _ in range(900)]
    picks = [Pick(n, label, chance.randrange(classes), chance.randrange(5) / 4) for n, label in enumerate(labels)]
    images = {pick.place: str(pick.place) for pick in picks}
    whole, merged = Gallery.of(picks, images), Gallery()
    chance.shuffle(picks)
    for start in range(0, len(picks), 60):
        part = Gallery.of(picks[start : start + 60], images)
        merged = merged.merged(Gallery.model_validate_json(part.model_dump_json()))
    assert merged == whole
    assert len({pick.label for pick in whole.samples}) == min(classes, SAMPLES)


@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: (x - 0.5) / 0.2, lambda x: 255 * x.permute(0, 2, 3, 1)])
def test_a_recipes_own_photos_keep_their_colours_and_proportions(store, arrange):
    photos = torch.zeros(8, 3, 64, 128)
    photos[:, 0, :, :64] = photos[:, 2, :, 64:] = 1
    image = pixels(shown(finished(store, {"epochs": 1}, on_inputs(arrange(photos)))).samples[0])
    assert image.shape == (32, 64, 3)
    assert (image[0, 0].tolist(), image[0, -1].tolist()) == ([255, 0, 0], [0, 0, 255])


def test_the_record_is_small_even_for_noise_and_only_the_last_is_kept(store):
    rig = finished(store, {"epochs": 1, "optimizer": {"lr": 1e-6}}, on_inputs(torch.rand(90, 3, 64, 64)))
    rig.resume(epochs=2)
    rig.finish()
    (entry,) = store.entries(f"{rig.run.prefix}galleries/")
    assert len(shown(rig).mistakes) == MISTAKES
    assert entry.size < 300_000


def test_trouble_with_the_gallery_changes_no_result(store, monkeypatch):
    def refuse(_verb, key):
        if "galleries/" in key:
            raise UnavailableError("the disk is full")

    expected, unwritten, broken = Rig(store).finish(), Rig(store), Rig(store)
    assert unwritten.finish(HookedStore(store, refuse)) == expected
    monkeypatch.setattr(thumbnails, "extended", lambda *_: 1 / 0)
    assert broken.finish() == expected
    for rig in (unwritten, broken):
        assert shown(rig).model_dump() == {"split": "test", "samples": [], "mistakes": []}
