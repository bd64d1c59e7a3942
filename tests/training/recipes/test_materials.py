"""Packed data, preprocessing, the built-in networks and fine-tuning."""

from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn

from models import cifar_net, cnn, lenet5, mlp
from steptrain import Recipe
from steptrain.data.packed import Form, PackedSplit, Shard, encode_shard
from steptrain.errors import InputError
from steptrain.runs.records import sha256
from steptrain.spec import parse_spec
from steptrain.spec.materials import TORCHVISION, AugmentSpec
from steptrain.training.learner import fine_tuning
from steptrain.training.recipes import networks
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.samples import shards
from steptrain.training.samples.base import CPU
from steptrain.training.samples.preprocessing import Preprocessing
from steptrain.training.samples.sources import Sources
from steptrain.uploads.bundles import WEIGHTS_FILE, put_bundle
from steptrain.uploads.chunks import chunk_key, store_fetch
from tests.support import photos
from tests.support.rig import Killed, Rig, Tiny, raising, troubled


def putter(store):
    def put(data):
        store.write(chunk_key(sha256(data)), data)
        return sha256(data)

    return put


def test_data_larger_than_memory_is_read_shard_by_shard_once_an_epoch(monkeypatch):
    monkeypatch.setattr(shards, "WINDOW_BYTES", 3 * 10 * 4)
    numbers = np.array_split(np.arange(107), 11)
    chunks = {f"{n:064}": encode_shard(part[:, None].astype("float32"), part) for n, part in enumerate(numbers)}
    split = PackedSplit(
        shards=[Shard(chunk=name, samples=len(part)) for name, part in zip(chunks, numbers, strict=True)], per_class=[]
    )
    form, reads = Form(kind="features", shape=[1], dtype="float32", classes=[]), Counter()

    def epoch(number, keep_bytes):
        samples = shards.ShardedSamples(
            split, form, lambda name: reads.update([name]) or chunks[name], keep_bytes, shuffled=True
        )
        seen = []
        for indices in samples.order(0, number).split(8):
            inputs, labels = samples.fetch(indices, CPU)
            assert inputs.flatten().tolist() == labels.tolist() == indices.tolist()
            assert keep_bytes or len(samples._held) <= 3
            seen += labels.tolist()
        return seen

    first = epoch(0, keep_bytes=0)
    assert (sorted(first), set(reads.values()), len(reads)) == (list(range(107)), {1}, 11)
    assert first == epoch(0, keep_bytes=10**9) != epoch(1, keep_bytes=0)


def test_a_run_on_streamed_and_augmented_photos_resumes_exactly(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("steptrain.data.packing.pack.CHUNK_BYTES", 1000)
    monkeypatch.setattr(shards, "WINDOW_BYTES", 2000)
    packed = photos.Packed(photos.fill(tmp_path / "photos", {"cats": 20, "dogs": 20}))
    for data in packed.chunks.values():
        putter(folder)(data)
    spec = {"data": {"source": packed.manifest.put(putter(folder)), "augment": True, "normalize": True}}

    class Plain(Recipe):
        def loss(self, model, batch):
            return self.after_forward(model, super().loss(model, batch))

        after_forward = Tiny.after_forward

    rig = Rig(folder, spec | {"checkpoint": {"every_batches": 1}}, troubled({3: raising(Killed())}, Plain))
    assert rig.finish() == Rig(folder, spec, Recipe).finish()
    assert [score.label for score in rig.view().result.per_class] == ["cats", "dogs"]
    assert "held out" in rig.view().warnings[0]

    class Wrapping(Recipe):
        def build_datasets(self):
            return {
                name: torch.utils.data.Subset(data, range(len(data))) for name, data in super().build_datasets().items()
            }

    # Equal only if the wrapper is read in the shards' order too.
    unaugmented = {"data": spec["data"] | {"augment": False}}
    assert Rig(folder, unaugmented, Wrapping).finish() == Rig(folder, unaugmented, Recipe).finish()
    assert rig.outcome() != Rig(folder, {"data": spec["data"] | {"augment": False}}, Recipe).finish()


def test_normalisation_gives_the_training_data_zero_mean_and_unit_variance():
    train = RecipeContext(
        parse_spec({"data": {"source": "mnist-sample", "normalize": True}}), Sources(None)
    ).data.splits()["train"]
    inputs, _ = train.fetch(torch.arange(len(train)), CPU)
    assert (inputs.mean().item(), inputs.std().item()) == pytest.approx((0, 1), abs=1e-4)


def test_augmentation_gives_only_flips_and_shifts_and_all_of_them():
    image = torch.arange(1, 10, dtype=torch.uint8).view(1, 1, 3, 3)
    form = Form(kind="image", shape=[1, 3, 3], dtype="uint8", classes=[])
    torch.manual_seed(0)
    made = Preprocessing(form=form, shape=form.shape).apply(
        image.repeat(500, 1, 1, 1), AugmentSpec(flip=True, crop=True)
    )
    possible = {
        tuple(nn.functional.pad(side, [1] * 4)[0, 0, top : top + 3, left : left + 3].flatten().tolist())
        for side in (image, image.flip(3))
        for top in range(3)
        for left in range(3)
    }
    assert {tuple((one * 255).round().int().flatten().tolist()) for one in made} == possible


@pytest.mark.parametrize("network", [cifar_net.Net, cnn.Net, lenet5.Net, mlp.Net])
@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 8, 8), (3, 13, 15), (3, 32, 32), (2, 17, 45)])
def test_built_in_networks_fit_any_channels_size_and_classes(network, shape):
    assert network(shape=shape, classes=7)(torch.zeros(2, *shape)).shape == (2, 7)


def test_cifar_net_is_the_tutorials():
    assert sum(parameter.numel() for parameter in cifar_net.Net().parameters()) == 62_006


def test_torchvisions_names_are_all_known():
    assert sorted(TORCHVISION) == torchvision.models.list_models(torchvision.models)


def built(model, **data):
    return networks.build(
        RecipeContext(parse_spec({"model": model, "data": {"source": "mnist-sample"} | data}), Sources(None))
    )


def test_a_torchvision_network_is_fitted_to_grey_digits():
    context = RecipeContext(
        parse_spec({"model": "resnet18", "data": {"source": "mnist-sample", "image_size": 40}}), Sources(None)
    )
    inputs, _ = context.data.splits()["test"].fetch(torch.arange(2), CPU)
    assert inputs.shape == (2, 3, 40, 40)
    assert networks.build(context)(inputs).shape == (2, 10)


def test_images_too_small_for_a_torchvision_network_are_named():
    with pytest.raises(InputError, match=r"Set data\.image_size"):
        built("alexnet")


def uploaded_weights(store, model):
    weights = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    return put_bundle({WEIGHTS_FILE: safetensors.torch.save(weights)}, putter(store))


def test_fine_tuning_keeps_frozen_layers_and_replaces_a_head_that_does_not_fit(folder):
    given = Tiny().build_model()
    given[4] = nn.Linear(12, 1000)
    spec = {"model": {"weights": uploaded_weights(folder, given), "freeze": "backbone"}}
    rig = Rig(folder, spec | {"step": {"batches": 4}})
    assert rig.finish() == Rig(folder, spec).finish()
    for name, tensor in rig.weights().items():
        assert name.startswith("4.") != torch.equal(tensor, given.state_dict()[name]), name
    assert "a new head: 4" in rig.log()

    thawed = rig.fork("latest", {"model": {"freeze": []}, "epochs": 4})
    thawed.finish()
    assert not torch.equal(thawed.weights()["0.weight"], given[0].weight)


def test_weights_with_layers_to_spare_are_warned_of(folder):
    deeper = Tiny().build_model().extend([nn.Linear(3, 3), nn.Linear(3, 3)])
    rig = Rig(folder, {"model": {"weights": uploaded_weights(folder, deeper)}})
    rig.finish()
    assert "4 tensors that the model has no place for" in rig.view().warnings[0]


def test_what_code_writes_into_an_upload_does_not_reach_a_run_with_another_spec(folder):
    reference = put_bundle({"a.txt": b"as uploaded"}, putter(folder))
    first, second = (RecipeContext(parse_spec({"seed": seed}), Sources(store_fetch(folder))) for seed in (1, 2))
    for name in ("a.txt", "cache.npy"):
        (first.path(reference) / name).write_text("written")
    assert (first.path(reference) / "cache.npy").exists()
    assert {file.name: file.read_text() for file in second.path(reference).iterdir()} == {"a.txt": "as uploaded"}


def test_weights_of_another_network_are_refused(folder):
    rig = Rig(folder, {"model": {"weights": uploaded_weights(folder, nn.Sequential(nn.Linear(5, 12)))}})
    rig.drive()
    assert "0.weight should have shape [12, 6] and has shape [12, 5]" in rig.view().error.message


@pytest.mark.parametrize(("patterns", "complaint"), [(["layr1"], "Did you mean layer1"), (["*"], "nothing to train")])
def test_a_freeze_that_cannot_be_meant_is_refused(patterns, complaint):
    with pytest.raises(InputError, match=complaint):
        fine_tuning.freeze(built("resnet18"), patterns)


def test_a_compiled_child_module_leaves_no_trace_in_the_hash(folder):
    class Compiled(Tiny):
        def build_model(self):
            model = super().build_model()
            model[4] = torch.compile(model[4], backend="eager")
            return model

    rig = Rig(folder, {"step": {"epochs": 1}}, Compiled)
    assert rig.finish()[0] == Rig(folder).finish()[0]
    assert "4._orig_mod.weight" in rig.weights()
