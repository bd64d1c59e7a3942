"""State that is kept in plain attributes is saved, and private generators are seeded."""

import pytest

from steptrain.training import codec, conditions
from tests.support.project_rig import CUT, UNCUT, ProjectRig

NOISY_DATA = """
    class Noisy:
        def __init__(self, draw):
            self.rows, self.draw = points(40, 1), draw
        def __len__(self):
            return 40
        def __getitem__(self, index):
            inputs, label = self.rows[index]
            return inputs + float(self.draw()), label
"""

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


@pytest.mark.parametrize(
    "draw",
    [
        "np.random.default_rng(1).random",
        "np.random.RandomState(1).rand",
        "np.random.RandomState(np.random.Philox(1)).rand",
        "random.Random().random",
        "functools.partial(torch.rand, (), generator=torch.Generator())",
        "lambda: np.random.default_rng().random()",
    ],
)
@pytest.mark.slow
def test_a_private_generator_is_seeded_for_each_batch(folder, draw):
    source = f"""{NOISY_DATA}
    class Mine(Base):
        def build_datasets(self):
            return {{"train": Noisy({draw})}}
    """
    expected = ProjectRig(folder, source, UNCUT).hash()
    assert ProjectRig(folder, source, CUT).hash() == expected
    assert ProjectRig(folder, source, {"step": {"batches": 7}, "data": {"loader_workers": 1}}).hash() == expected


def test_seeded_generators_differ_by_batch_and_twins_stay_twins(folder, tmp_path):
    source = f"""
        class Mine(Base):
            def __init__(self):
                self.image, self.mask, self.other = (np.random.default_rng(seed) for seed in (0, 0, 1))
            def shift(self, model):
                with open({str(tmp_path / "drawn")!r}, "a") as file:
                    print(self.image.random(), self.mask.random(), self.other.random(), file=file)
                return 0
    """
    rig = ProjectRig(folder, source, UNCUT)
    rig.finish()
    image, mask, other = zip(*map(str.split, (tmp_path / "drawn").read_text().splitlines()), strict=True)
    assert image == mask and len({*image, *other}) == 30
    # These values are part of the weights of every run that has such a generator.
    assert (image[0], other[14]) == ("0.5521108558801598", "0.9718352503071898")
    assert "These generators are seeded for each batch: self.image, self.mask, self.other." in rig.log()


def test_constant_data_stays_out_of_checkpoints(folder):
    source = """
        TABLE = np.ones((1000, 1000))
        class Mine(Base):
            def __init__(self):
                self.table, self.words, self.count = torch.ones(1000, 1000), [str(n) for n in range(50_000)], 0
            def shift(self, model):
                self.count, self.in_use = self.count + 1, self.table
                return 0
    """
    rig = ProjectRig(folder, source, CUT)
    rig.finish()
    assert rig.checkpoints()[0].size_bytes < 10_000
    assert list(codec.decode(rig.newest().model)["loose"]["changes"]) == ["self"]


def test_the_stored_form_is_pinned(folder):
    """Paused runs hold these paths and tags, so a later release must still read them."""
    source = """
        class Note:
            pass
        def counter(count=0):
            def advance():
                nonlocal count
                count += 1
            return advance
        class Mine(Base):
            def __init__(self):
                self.table, self.advance = {"key": [0]}, counter()
            def shift(self, model):
                self.table["key"][0], self.note, model[0].mark = 1, Note(), (model[2], {1: {2}})
                return self.advance() or 0
    """
    rig = ProjectRig(folder, source, {"batches": 1})
    rig.finish()
    assert codec.decode(rig.newest().model)["loose"] == {
        "changes": {
            "self": ("Mine", False, {"attributes": ([], [("note", ("new", 0))])}),
            "self.table['key']": ("list", False, {"items": [1]}),
            "self.advance.<count>": ("cell", False, {"attributes": ([], [("cell_contents", 1)])}),
            "model.0": ("Linear", False, {"attributes": ([], [("mark", ("new", 1))])}),
        },
        "table": [
            ("object", ("", "<train.py>.Note"), {}),
            ("tuple", [("built", "model.2"), ("new", 2)], None),
            ("mapping", "dict", [(1, ("new", 3))], None),
            ("set", [2], None),
        ],
        "modules": [],
    }


def test_a_fork_takes_new_arguments_and_keeps_what_training_changed(folder):
    source = """
        class Mine(Base):
            def __init__(self):
                self.size, self.count = self.args["size"], 0
            def shift(self, model):
                self.count += 1
                return 0
            def metrics(self, model, batch):
                return {"loss": 0, "size": self.size, "count": self.count}
    """
    rig = ProjectRig(folder, source, {"recipe": {"args": {"size": 1}}})
    rig.finish()
    rig.resume({"recipe": {"args": {"size": 2}}}, epochs=4)
    assert rig.finish()[0].metrics["validation"] == {"loss": 0, "size": 2, "count": 20}


def test_a_flag_does_not_outlive_the_file_that_it_stands_for(folder):
    source = """
        class Mine(Base):
            opened = False
            def shift(self, model):
                if not self.opened:
                    self.file, self.opened = __import__("io").StringIO(), True
                self.file.write("batch")
                return 0
    """
    rig = ProjectRig(folder, source, CUT)
    assert rig.hash() == ProjectRig(folder, source, UNCUT).hash()
    assert rig.exactness().status == "verified"
    (warning,) = rig.warnings()
    assert warning.startswith("self.file holds a StringIO, which no checkpoint can keep, so the other changes")


@pytest.mark.parametrize(
    ("statement", "warning"),
    [
        ("self.frame.loc[0, 'seen'] += 1", "self.frame holds a DataFrame that training has changed"),
        ("self.average = AveragedModel(model, avg_fn=lambda *each: each[0])", "self.average holds a function"),
    ],
)
@pytest.mark.slow
def test_state_that_cannot_be_saved_gets_a_warning_even_if_no_check_sees_it(folder, statement, warning):
    source = f"""
        import pandas
        from torch.optim.swa_utils import AveragedModel
        class Mine(Base):
            def __init__(self):
                self.frame = pandas.DataFrame(dict(seen=[0], name=["a"]))
            def shift(self, model):
                {statement}
                return 0
    """
    rig = ProjectRig(folder, source, UNCUT)
    rig.finish()
    assert [each.startswith(warning) for each in rig.warnings()] == [True]


def test_a_failed_batch_that_changed_loose_state_leaves_no_breakpoint(folder, tmp_path):
    source = f"""
        class Mine(Base):
            seen = 0
            def shift(self, model):
                self.seen += 1
                if self.seen == 7 and not os.path.exists(marker := {str(tmp_path / "failed")!r}):
                    os.mkdir(marker)
                    raise OSError("a flaky disk")
                return self.seen / 10
    """
    rig = ProjectRig(folder, source, UNCUT)
    assert rig.hash() == ProjectRig(folder, source, UNCUT).hash()
    assert "nothing was saved" in rig.log()


def test_a_run_of_the_first_release_keeps_losing_its_loose_state_and_is_told(folder, monkeypatch):
    """Its weights must stay those that it would have had. The comparison with the release is in test_hashes.py."""
    establish = conditions.establish
    monkeypatch.setattr(conditions, "establish", lambda resources, _, *rest: establish(resources, {}, *rest))
    rig = ProjectRig(folder, CASES["self.seen"], CUT)
    rig.finish()
    assert codec.decode(rig.newest().model)["loose"] is None
    assert (rig.exactness().status, rig.exactness().batch) == ("broken", 5)


GUARDED = {
    "a large cache with its flags": """
        class Cached:
            def __init__(self):
                self.rows, self.have = points(40, 1), np.zeros(40, bool)
                self.cache = np.zeros((40, 450_000), "float32")
            def __len__(self):
                return 40
            def __getitem__(self, index):
                if not self.have[index]:
                    self.cache[index, :4], self.have[index] = self.rows[index][0], True
                return self.cache[index, :4].copy(), self.rows[index][1]
        class Mine(Base):
            def build_datasets(self):
                return {"train": Cached()}
    """,
    "a file in a dict": """
        class Mine(Base):
            def __init__(self):
                self.opened, self.handles = False, {}
            def shift(self, model):
                if not self.opened:
                    self.opened, self.handles["log"] = True, __import__("io").StringIO()
                return self.handles["log"].write("x")
    """,
    "a hook on a weight": """
        class Mine(Base):
            hooked = False
            def shift(self, model):
                if not self.hooked:
                    self.hooked, _ = True, model[0].weight.register_hook(torch.neg)
                return 0
    """,
    "a hook on a layer": """
        class Mine(Base):
            calls = 0
            def shift(self, model):
                if self.calls == 0:
                    model[0].register_forward_hook(lambda layer, _, output: output * (1 + layer.training))
                self.calls += 1
                return 0
    """,
    "objects that cannot be read": """
        class Odd(TensorDataset):
            def to_numpy(self, index): ...
        class Lazy(dict):
            def items(self):
                raise ValueError
        class Mine(Base):
            def build_datasets(self):
                self.train, self.lazy = Odd(*points(40, 1).tensors), Lazy(key=1)
                with torch.inference_mode():
                    self.train.frozen, self.train.lazy = torch.zeros(20_000_000), Lazy.fromkeys(range(99))
                return {"train": self.train}
    """,
}


@pytest.mark.parametrize("name", GUARDED)
def test_code_that_starts_again_by_itself_stays_exact(folder, name):
    rig = ProjectRig(folder, GUARDED[name], {"step": {"batches": 7}})
    assert rig.hash() == ProjectRig(folder, GUARDED[name], UNCUT).hash()
    assert rig.exactness().status == "verified"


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


def test_new_arguments_drop_what_the_data_has_cached_and_name_the_rest(folder):
    source = """
        class Scaled:
            def __init__(self, scale, caching):
                self.rows, self.scale, self.caching, self.cache = points(40, 1), scale, caching, {}
            def __len__(self):
                return 40
            def __getitem__(self, index):
                sample = self.rows[index][0] * self.scale, self.rows[index][1]
                return self.cache.setdefault(index, sample) if self.caching else sample
        class Mine(Base):
            def build_datasets(self):
                self.train, self.losses = Scaled(**self.args), []
                return {"train": self.train}
            def shift(self, model):
                return self.losses.append(0) or 0
    """
    hashes = []
    for caching in (True, False):
        rig = ProjectRig(folder, source, {"recipe": {"args": {"scale": 1, "caching": caching}}})
        rig.finish()
        fork = rig.fork(changes={"epochs": 4, "recipe": {"args": {"scale": 9}}})
        hashes.append(fork.finish()[0].weights_sha256)
        assert any("keep what training put there before: self.losses." in each for each in fork.view().warnings)
    assert hashes[0] == hashes[1]


def test_the_gradients_of_a_layer_that_joins_the_optimizer_later_are_not_saved(folder):
    source = """
    class Mine(Base):
        def build_optimizer(self, model):
            model[0].requires_grad_(False)
            self.optimizer, self.thawed = torch.optim.Adam(model[2].parameters()), False
            return self.optimizer
        def on_epoch_start(self, model):
            if self.progress.epoch == 1:
                self.optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
                self.thawed = True
    """
    rig = ProjectRig(folder, source, CUT)
    assert rig.hash() == ProjectRig(folder, source, UNCUT).hash()
    assert "thawed" in rig.log()
    assert ".grad" not in rig.log()
