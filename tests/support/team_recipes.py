"""Recipes for data-parallel tests. This file is uploaded as a run's code, and also imported for one worker."""

import os
import signal
import threading
from pathlib import Path

import torch
from torch import nn

from steptrain import Recipe
from steptrain.training.samples.base import TensorSamples


class Smooth(Recipe):
    """Nothing in it depends on how a batch is shared. In batches of 8, the last has one sample."""

    shape = (6,)

    def build_datasets(self):
        inputs = torch.randn(241, *self.shape, generator=torch.Generator().manual_seed(5))
        labels = (inputs.flatten(1)[:, 0] > 0).long() + (inputs.flatten(1)[:, 1] > 0.5).long()
        parts = zip(inputs.split([41, 70, 130]), labels.split([41, 70, 130]), strict=True)
        return {name: TensorSamples(*part) for name, part in zip(("train", "validation", "test"), parts, strict=True)}

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 3))

    @property
    def batch(self):
        return self._recipe_context.cursor.batch + 1


class Pieces(Smooth):
    """Calls the model through its parts. Some are frozen, thawed later, never used, or used by some samples."""

    def build_model(self):
        self.temperature = nn.Parameter(torch.ones(()))
        parts = {name: nn.Linear(6, 6) for name in ("frozen", "thawed", "unused", "rare")}
        parts["frozen"].requires_grad_(False)
        parts["thawed"].requires_grad_(False)
        return nn.ModuleDict(parts | {"body": super().build_model()})

    def build_optimizer(self, model):
        optimizer = super().build_optimizer(model)
        optimizer.param_groups[0].update(lr=0.01, weight_decay=0.5)  # which shows if an unused parameter is stepped
        optimizer.add_param_group({"params": [self.temperature]})
        return optimizer

    def loss(self, model, batch):
        if model.training and self.batch == 3:
            model.thawed.requires_grad_()
        inputs, labels = batch
        hidden = model.thawed(model.frozen(inputs))
        if (rare := inputs[:, :1] > 1.5).any():
            hidden = hidden + rare * model.rare(inputs)
        scores = (model.body(hidden) + model.body(-hidden) / 2) * self.temperature
        return nn.functional.cross_entropy(scores, labels)


class Noisy(Smooth):
    """Dropout and BatchNorm. Its args make trouble on one worker, once or every time."""

    def build_model(self):
        self.make_trouble("set-up")
        return nn.Sequential(nn.Linear(6, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Dropout(0.3), nn.Linear(40, 3))

    def build_optimizer(self, model):
        optimizer = super().build_optimizer(model)
        optimizer.register_step_post_hook(lambda *_: self.make_trouble("update"))
        return optimizer

    def loss(self, model, batch):
        hidden = model[:3](batch[0])
        if model.training:
            hidden.register_hook(lambda _: self.make_trouble("backward"))
        self.make_trouble("forward" if model.training else "scoring")
        return nn.functional.cross_entropy(model[3:](hidden), batch[1])

    def make_trouble(self, where):
        args = self.args
        if (args.get("where"), args.get("rank")) != (where, int(os.environ.get("RANK", "0"))):
            return
        if self.batch != args.get("batch", self.batch) or ("once" in args and Path(args["once"]).exists()):
            return
        if "once" in args:
            Path(args["once"]).touch()
        print(f"trouble in {where}")
        if args["what"] == "raise":
            raise ValueError("a bad sample")
        if args["what"] == "hang":
            threading.Event().wait()
        os.kill(os.getpid(), getattr(signal, args["what"]))


class Remembering(Smooth):
    """What it trains on depends on state that differs from worker to worker."""

    def build_model(self):
        self.centre = torch.zeros(6)
        model = nn.ModuleList([super().build_model(), nn.Embedding(3, 6, max_norm=0.5)])
        model.register_buffer("level", torch.zeros(6))
        model.register_buffer("history", None, persistent=False)
        model.register_buffer("places", torch.arange(6).expand(2, -1), persistent=False)
        return model

    def loss(self, model, batch):
        inputs, labels = batch
        shift = self.centre + model.level + (0 if model.history is None else model.history.mean(0))
        if model.training:
            self.centre = self.centre.lerp(inputs.mean(0), 0.5)
            model.level.lerp_(inputs.mean(0), 0.5)
            if self.batch % 3 == 0:
                model.history = inputs.clone()
            shift = shift + model[1](labels)
        return nn.functional.cross_entropy(model[0](inputs - shift), labels)

    def state_dict(self):
        return self.centre

    def load_state_dict(self, state):
        self.centre = state


class Drifting(Smooth):
    def loss(self, model, batch):
        model[0].bias.data += batch[0].mean()
        return super().loss(model, batch)


class Pictures(Smooth):
    shape = (3, 6, 6)

    def build_model(self):
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))


class Picky(Pictures):
    """In one batch, one worker cannot do with channels-last."""

    def loss(self, model, batch):
        if self.batch == 2 and os.environ["RANK"] == "1" and not model[0](batch[0]).is_contiguous():
            raise RuntimeError("the input must be contiguous")
        return super().loss(model, batch)
