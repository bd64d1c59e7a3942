"""Training may change what the model, the optimizers and the data consist of, and still resumes exactly."""

import pytest

from tests.support.project_rig import exact

BUFFERS = """
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("hidden", None)
            self.register_buffer("bank", torch.zeros(1, 2))
            self.register_buffer("level", torch.tensor(0))
            self.register_buffer("first", torch.ones(2))
            self.is_ready = False
        def forward(self, inputs):
            if not self.is_ready:
                self.register_buffer("mean", inputs.mean(0) + self.first.sum(), persistent=False)
                self.is_ready, self.first = True, None
            scores = super().forward(inputs - self.mean) + self.bank.mean(0) + self.level
            scores = scores if self.hidden is None else scores * self.hidden.sigmoid()
            if self.training:
                self.hidden, self.bank = scores.detach()[0], torch.cat([self.bank, scores.detach()])
                self.level = 0.9 * self.level + 0.1
            return scores
    class Mine(Base):
        def build_model(self):
            return Net()
"""
LAYERS = """
    class Mine(Base):
        def build_optimizer(self, model):
            model[0].requires_grad_(False)
            self.optimizer = torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9)
            return self.optimizer
        def on_epoch_start(self, model):
            if self.progress.epoch == 1:
                self.optimizer.param_groups[0]["params"] += model[0].requires_grad_().parameters()
                model[2] = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3))
                self.optimizer.add_param_group({"params": model[2].parameters()})
"""
SHARED_MEMORY = """
    class Mine(Base):
        def build_model(self):
            model = super().build_model()
            self.teacher = copy.deepcopy(model)
            return model
        def after_update(self, model):
            if self.progress.batch == 1:
                self.teacher[0].weight.data = model[0].weight.data
        def shift(self, model):
            return self.teacher(torch.ones(4)).sum().detach()
"""
RELABELLED = """
    class Mine(Base):
        def build_datasets(self):
            self.chosen = Subset(points(60, 1), list(range(40)))
            return super().build_datasets() | {"train": self.chosen}
        def on_epoch_end(self, model, metrics):
            inputs, labels = self.chosen.dataset.tensors
            labels[:20] = model(inputs[:20]).argmin(1)
            self.chosen.indices = np.random.permutation(60)[:40].tolist()
"""


@pytest.mark.parametrize("name", ["BUFFERS", "LAYERS", "SHARED_MEMORY", "RELABELLED"])
def test_it_resumes_exactly_and_without_a_warning(folder, name):
    rig = exact(folder, globals()[name], cut={"step": {"batches": 7}})
    assert rig.warnings() == []
    assert "optimizers[0]" not in rig.log()


def test_data_that_grows_keeps_its_epochs_and_its_schedule(folder):
    source = """
    class Mine(Base):
        def build_datasets(self):
            self.chosen = Subset(points(60, 1), list(range(24)))
            return super().build_datasets() | {"train": self.chosen}
        def on_epoch_end(self, model, metrics):
            self.chosen.indices += range(40, 48)
    """
    rig = exact(folder, source, {"schedule": "cosine"}, {"step": {"batches": 5}})
    assert [row["batch"] for row in rig.metrics("epoch")] == [3, 7, 12]
    assert ["length has changed" in each for each in rig.warnings()] == [True]


def test_a_stream_that_changes_itself_is_read_again_from_how_its_pass_began(folder):
    source = """
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self):
            self.order, self.passes, self.waiting = list(range(40)), 0, []
        def __iter__(self):
            self.passes += 1
            random.Random(self.passes).shuffle(self.order)
            for index in self.order:
                self.waiting.append(index)
                if len(self.waiting) > 5:
                    yield points(40, 1)[self.waiting.pop(random.randrange(5))]
    class Mine(Base):
        def build_datasets(self):
            return super().build_datasets() | {"train": Stream()}
    """
    assert exact(folder, source, {"batches": 13}, {"step": {"batches": 3}}).exactness().checks == 4
