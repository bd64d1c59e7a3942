"""Whether a run keeps its features, and under which key.

The choice follows from the spec and the model, and never from the machine's memory or the run's length.
"""

import hashlib
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn

import steptrain
from steptrain.training.features.cut import CutModel, NotKept
from steptrain.training.features.kept import Features
from steptrain.training.fingerprints import bytes_of
from steptrain.training.recipes import networks
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.samples.base import Samples, Subset, TensorSamples
from steptrain.training.samples.preprocessing import Preprocessed
from steptrain.training.samples.shards import ShardedSamples
from steptrain.training.speed.layout import Choice, Layout

# Each worker holds them all. This leaves room on an instance of 2 GB.
MAX_BYTES = 512 * 10**6
# Features that are many times their inputs come from the first layers, which are quicker to compute than to read.
_MAX_GROWTH = 2
# A fixed batch has about this many input values: 8 photos of 224 px on a CPU, where its caches hold them, and 64 on a
# GPU. Changing these changes the weights of paused runs.
_BATCH_VALUES = {"cpu": 8 * 3 * 224**2, "cuda": 64 * 3 * 224**2}
_MAX_BATCH_SIZE = 256
_PROOF_SAMPLES = 2


@dataclass(frozen=True)
class _Proved:
    position: int
    place: str
    layout: Choice | None
    example: torch.Tensor


_last_proof: dict[str, _Proved] = {}
"""By architecture, so that a process proves the cut once for all of its steps and trials."""


@dataclass(frozen=True)
class Candidate:
    """A model with its weights loaded and its layers frozen, and the splits that training reads."""

    context: RecipeContext
    model: nn.Module
    splits: Mapping[str, Samples]
    layout: Layout
    computing: Callable[[], AbstractContextManager[None]]
    enter_train_mode: Callable[[], None]

    def keep(self) -> tuple[CutModel, Features, str]:
        """Also returns a sentence for the log. Raises NotKept."""
        spec, preprocessing = self.context.spec, self.context.data.preprocessing
        if spec.data.augment is not None and (spec.data.augment.flip or spec.data.augment.crop):
            raise NotKept("data.augment changes the samples in each epoch")
        assert preprocessing is not None
        network = CutModel(self.model, self.enter_train_mode)
        architecture = repr((spec.model.name, sorted(spec.model.args.items()), spec.model.freeze, spec.precision))
        proved = self._prove(network, preprocessing.shape, f"{architecture}{len(preprocessing.form.classes)}")

        values, size_bytes = math.prod(preprocessing.shape), proved.example.nbytes * sum(map(len, self.splits.values()))
        if size_bytes > MAX_BYTES:
            raise NotKept(f"their outputs take {size_bytes / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:,.0f} MB")
        if proved.example.numel() > _MAX_GROWTH * values:
            raise NotKept(f"their outputs are too large: {proved.example.numel() / values:.1f} times the inputs")

        def compute(inputs: torch.Tensor) -> torch.Tensor:
            return self._compute(network, inputs)

        batch_size = max(1, min(_MAX_BATCH_SIZE, _BATCH_VALUES[self.context.device.type] // values))
        keys = self._keys(network, architecture, batch_size)
        features = Features(self.context, self.splits, compute, proved.example, batch_size, *keys)
        size = f"{size_bytes / 1e6:,.1f} MB"
        return (
            network,
            features,
            f"The frozen layers {proved.place} are computed once, and {size} of features are kept.",
        )

    def _prove(self, network: CutModel, shape: list[int], architecture: str) -> _Proved:
        layout, device = self.layout, self.context.device
        subject = repr((architecture, shape, device))
        proved = _last_proof.get(f"{subject}{layout.choice}")
        if proved is None:
            asked = layout.choice
            inputs = torch.randn(_PROOF_SAMPLES, *shape, generator=torch.Generator().manual_seed(0)).to(device)
            with self.context.setting_up("finding the frozen part of the model"):
                with layout.as_if("plain"):
                    place = network.find(inputs)
                layout.choose(inputs)
                try:
                    example = self._compute(network, inputs[:1])
                except Exception as error:
                    if not layout.is_to_blame(error):
                        raise
                    layout.abandon()
                    example = self._compute(network, inputs[:1])
            proved = _Proved(network.position, place, layout.choice, example[0].cpu())
            _last_proof.clear()
            _last_proof.update({f"{subject}{choice}": proved for choice in (asked, layout.choice)})
        network.position, layout.choice = proved.position, proved.layout
        return proved

    def _compute(self, network: CutModel, inputs: torch.Tensor) -> torch.Tensor:
        network.eval()
        with torch.no_grad(), self.computing():
            return network.features(inputs)

    def _keys(self, network: CutModel, architecture: str, batch_size: int) -> tuple[str, str]:
        """This machine's key and the run's. A key's first part says what is computed, and its second where."""
        conditions, spec = self.context.conditions, self.context.spec
        settings = network.position, batch_size, self.layout.choice, conditions["arithmetic"], conditions["threads"]
        data = [part for name, samples in sorted(self.splits.items()) for part in (name, *_identity(samples))]
        what = _digest([architecture, networks.source_of(spec.model.name), settings, *network.frozen_tensors(), *data])

        library = "timm" if spec.model.timm_name else "torchvision" if spec.model.takes_colour else None
        machine = [conditions[name] for name in ("torch", "cpu", "device")]
        if conditions["device"] == "cpu" and conditions["arithmetic"] != "portable":
            machine.append(conditions["cpu_model"])
        own = f"{what}-{_digest([steptrain.__version__, library and sys.modules[library].__version__, machine])[:12]}"
        earlier = str(conditions.get("features_key"))
        return own, earlier if earlier.startswith(what) else own


def _identity(samples: Samples) -> list[object]:
    """All that the samples' values depend on."""
    if isinstance(samples, Preprocessed):
        return [samples.preprocessing.model_dump_json(), *_identity(samples.source)]
    if isinstance(samples, Subset):
        return [samples.indices, *_identity(samples.source)]
    if isinstance(samples, ShardedSamples):
        return [samples.chunks]
    assert isinstance(samples, TensorSamples)
    return [samples.inputs, samples.labels]


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            digest.update(f"{part.dtype}{list(part.shape)}".encode())
            digest.update(bytes_of(part).data)
        else:
            digest.update(f"{part!r}\0".encode())
    return digest.hexdigest()[:32]
