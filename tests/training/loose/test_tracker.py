"""State that is kept in plain attributes is saved."""

import pytest

from steptrain.training import codec, conditions
from tests.support.project_rig import CUT, UNCUT, ProjectRig

# Each names what the log must mention.
CASES = {
    "self.seen": """
        class Mine(Base):
            seen = 0
            def shift(self, model):
                self.seen += 1
                return self.seen / 10
    """,
    "model.carried": """
        class Carry(nn.Linear):
            carried = None
            def forward(self, inputs):
                scores = super().forward(inputs) + (0 if self.carried is None else self.carried)
                self.carried = scores.detach().mean(0)
                return scores
        class Mine(Base):
            def build_model(self):
                return Carry(4, 2)
    """,
    "self.teacher": """
        class Mine(Base):
            def build_model(self):
                model = super().build_model()
                self.teacher = copy.deepcopy(model).requires_grad_(False)
                return model
            def shift(self, model):
                for slow, fast in zip(self.teacher.parameters(), model.parameters()):
                    slow.data.mul_(0.5).add_(fast.data)
                return self.teacher(torch.ones(4)).sum()
            def metrics(self, model, batch):
                return {"loss": F.cross_entropy(self.teacher(batch[0]), batch[1])}
    """,
    "self.snapshot": """
        class Mine(Base):
            snapshot = None
            def build_model(self):
                return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Flatten())
            def shift(self, model):
                if self.snapshot is None:
                    self.snapshot, self.live = copy.deepcopy(model), list(model.state_dict().values())
                with torch.no_grad():
                    return self.snapshot(torch.eye(4)).std() + self.live[0].sum()
    """,
    "self.second": """
        class Mine(Base):
            def build_optimizer(self, model):
                self.offset = nn.Parameter(torch.ones(4))
                self.second = torch.optim.Adam([self.offset], 0.1)
                self.scaler = torch.GradScaler("cpu", growth_interval=3)
                self.decay, self.calls = torch.optim.lr_scheduler.ExponentialLR(self.second, 0.9), 0
                return super().build_optimizer(model)
            def shift(self, model):
                self.scaler.scale(self.offset.square().sum()).backward()
                self.calls += 1
                if self.calls % 3 == 0:  # so gradients are left over at a cut
                    self.scaler.step(self.second), self.scaler.update(), self.second.zero_grad(), self.decay.step()
                return self.offset.detach() + self.scaler.get_scale() / 1e6
    """,
    "optimizers[0].inner": """
        class Wrapper(torch.optim.Optimizer):
            def __init__(self, parameters):
                super().__init__(parameters, {"lr": 0.1})
                self.inner = torch.optim.Adam(self.param_groups)
                self.param_groups = self.inner.param_groups
            def step(self):
                self.inner.step()
        class Mine(Base):
            scheduler_interval = "batch"
            def build_optimizer(self, model):
                return Wrapper(model.parameters())
            def build_scheduler(self, optimizer):
                return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    """,
    "<train.py>.HISTORY": """
        Step = collections.namedtuple("Step", "number value")
        HISTORY, TOTAL = collections.deque(maxlen=3), np.zeros(1)
        class Mine(Base):
            def shift(self, model):
                HISTORY.append(Step(len(HISTORY), model[0].bias.sum().item()))
                TOTAL[0] += HISTORY[0].value
                return float(TOTAL[0])
    """,
    "self.recent": """
        class Mine(Base):
            def __init__(self):
                self.recent = collections.OrderedDict(a=0.1, b=0.2, c=0.3)
                self.shared = self.alias = None
            def shift(self, model):
                self.recent.move_to_end(next(iter(self.recent)))
                if self.shared is None:
                    self.shared = self.alias = [0]
                    self.shared.append(self.shared)
                self.alias[0] += 1
                return next(iter(self.recent.values())) * self.shared[1][0]
    """,
    "self.later": """
        class Mine(Base):
            later = None
            def shift(self, model):
                self.later = self.later or np.random.default_rng(3)
                return self.later.random()
    """,
    "self.replay": """
        class Mine(Base):
            def __init__(self):
                self.replay = collections.deque(maxlen=99)
            def shift(self, model):
                return self.replay.append(0) or len(self.replay) / 10
            def state_dict(self):
                return list(self.replay)
            def load_state_dict(self, state):
                self.replay.extend(state)
    """,
    "self.scaler": """
        from sklearn.preprocessing import StandardScaler
        class Mine(Base):
            def __init__(self):
                self.scaler, self.fitted, self.sobol = StandardScaler(), False, torch.quasirandom.SobolEngine(4)
            def shift(self, model):
                if not self.fitted:
                    self.fitted, _ = True, self.scaler.fit([[0.0], [3.0]])
                return self.scaler.transform([[1.0]]).item() + self.sobol.draw()
    """,
    "self.steps": """
        import datetime
        class Mine(Base):
            steps = 0
            def shift(self, model):
                self.at, self.top = datetime.datetime.now(), torch.ones(2, 2).max(1)
                self.took, self.steps = self.at - self.at, self.steps + 1
                previous = getattr(self, "prior", torch.distributions.Normal(0, 1)).mean
                self.prior = torch.distributions.Normal(previous + 0.1, 1)
                return previous
    """,
    "self.records": """
        class Mine(Base):
            def __init__(self):
                self.records = [{"seen": 0} for _ in range(3000)]
            def shift(self, model):
                self.records[-1]["seen"] += 1
                return self.records[-1]["seen"] / 10
    """,
    "model.1.p": """
        class Mine(Base):
            def build_model(self):
                return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.9), nn.Linear(8, 2))
            def shift(self, model):
                model[1].p *= 0.8
                return 0
    """,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("sklearn" in CASES[name])) for name in CASES]
)
@pytest.mark.slow
def test_loose_state_is_saved_and_named_once(folder, name):
    cut = ProjectRig(folder, CASES[name], CUT)
    result, _, metrics = cut.finish()
    expected, _, expected_metrics = ProjectRig(folder, CASES[name], UNCUT).finish()
    assert (result, metrics) == (expected, expected_metrics)
    assert (cut.exactness().status, cut.exactness().checks, cut.warnings()) == ("verified", 3, [])
    assert cut.log().count(name) == 1


def test_a_run_of_the_first_release_keeps_losing_its_loose_state_and_is_told(folder, monkeypatch):
    """Its weights must stay those that it would have had. The comparison with the release is in test_hashes.py."""
    establish = conditions.establish
    monkeypatch.setattr(conditions, "establish", lambda resources, _, *rest: establish(resources, {}, *rest))
    rig = ProjectRig(folder, CASES["self.seen"], CUT)
    rig.finish()
    assert codec.decode(rig.newest().model)["loose"] is None
    assert (rig.exactness().status, rig.exactness().batch) == ("broken", 5)


@pytest.mark.parametrize("place", ["build_optimizer", "shift"])
def test_a_module_that_is_imported_late_has_its_state_saved_too(folder, place):
    helper = """
        import random
        calls, noise = 0, random.Random(1)
        def ramp():
            global calls
            calls += 1
            return calls / 10 + noise.random()
    """
    source = f"""
        class Mine(Base):
            def build_optimizer(self, model):
                {"import helper" if place == "build_optimizer" else ""}
                return super().build_optimizer(model)
            def shift(self, model):
                import helper
                return helper.ramp()
    """
    rig = ProjectRig(folder, source, CUT, helper=helper)
    assert rig.hash() == ProjectRig(folder, source, UNCUT, helper=helper).hash()
    assert "<helper.py>.calls" in rig.log()
