"""State that no checkpoint can keep gets a warning, and code that starts again by itself stays exact."""

import pytest

from tests.support.project_rig import CUT, UNCUT, ProjectRig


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


def test_an_attribute_that_a_resume_has_lost_is_explained(folder):
    source = """
        class Mine(Base):
            def on_epoch_start(self, model):
                self.bar = __import__("io").StringIO()
            def shift(self, model):
                return self.bar.write(".")
    """
    rig = ProjectRig(folder, source, CUT)
    rig.drive()
    assert "Before this resume, self.bar holds a StringIO, which no checkpoint can keep" in rig.now.error.traceback
