"""A recipe for random kills. Its loss depends on each kind of loose state, and it has no `state_dict`."""

import copy

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import steptrain

batches_seen = 0


class Loose(steptrain.Recipe):
    def build_datasets(self):
        features = torch.randn(1200, 8, generator=torch.Generator().manual_seed(0))
        labels = (features[:, 0] * features[:, 1] > 0).long()
        return {"train": TensorDataset(features, labels)}

    def build_model(self):
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval()
        self.carried = torch.zeros(8)
        self.recent_losses = [1.0]
        self.noise = np.random.default_rng(0)
        return model

    def loss(self, model, batch):
        global batches_seen
        features, labels = batch
        if not model.training:
            return nn.functional.cross_entropy(model(features), labels)
        batches_seen += 1
        self.carried = 0.9 * self.carried + 0.1 * features.mean(0)
        with torch.no_grad():
            for follower, leader in zip(self.teacher.parameters(), model.parameters(), strict=True):
                follower.lerp_(leader, 0.05)
        scores = model(features + self.carried + self.noise.normal(0, 0.05))
        loss = nn.functional.cross_entropy(scores, labels)
        pull = np.mean(self.recent_losses) / (10 + batches_seen % 7)
        self.recent_losses = [*self.recent_losses[-4:], loss.item()]
        return loss + pull * nn.functional.mse_loss(scores, self.teacher(features))
