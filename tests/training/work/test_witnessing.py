"""Each resume is compared with a witness, and a mismatch says what differed first."""

import pytest
import torch

from steptrain.runs import exactness
from steptrain.training import devices
from tests.support.project_rig import CUT, UNCUT, ProjectRig
from tests.support.rig import Killed, Rig, Tiny, troubled
from tests.support.search_rig import SearchRig

# A queue is a library's object, so what it holds is out of reach.
HIDDEN = """
    import queue
    class Hiding(Base):
        def __init__(self):
            self.hidden = queue.Queue()
        def count(self):
            self.hidden.put(None)
            return self.hidden.qsize()
"""
BROKEN = {
    "The batch's inputs differ": """
    class Mine(Hiding):
        def collate(self, samples):
            inputs, labels = super().collate(samples)
            return inputs + self.count(), labels
    """,
    "The loss differs on the same inputs": """
    class Mine(Hiding):
        def shift(self, model):
            return self.count()
    """,
    "The update differs after the same loss": """
    class Mine(Hiding):
        def train_batch(self, model, batch, optimizer):
            optimizer.param_groups[0]["lr"] = 0.1 / self.count()
            return super().train_batch(model, batch, optimizer)
    """,
    "The update differs after the same loss: an optimizer, a hook or a buffer": """
    class Mine(Hiding):
        def build_model(self):
            model = super().build_model()
            model.register_buffer("total", torch.zeros(()))
            return model
        def shift(self, model):
            model.total += self.count()
            return 0
    """,
    "The data differs: the train and validation split": """
    class Mine(Base):
        def build_datasets(self):
            order, rows = random.SystemRandom().sample(range(56), 56), points(56, 1)
            return {"train": Subset(rows, order[:40]), "validation": Subset(rows, order[40:])}
    """,
    # Its effect comes only after the batch that is compared.
    "self.noise is a generator or iterator, whose position cannot be saved": """
    class Mine(Base):
        calls = 0
        def __init__(self):
            self.noise = (n / 10 for n in itertools.count())
        def shift(self, model):
            self.calls += 1
            return next(self.noise) if self.calls % 3 == 0 else 0
    """,
}


def test_a_run_is_unchecked_until_a_resume_has_been_compared(folder):
    uncut, cut = Rig(folder, UNCUT), Rig(folder, CUT)
    assert uncut.finish() == cut.finish()
    assert uncut.view().exactness.model_dump() == {"status": "unchecked", "checks": 0, "batch": None, "cause": None}
    assert cut.view().exactness.model_dump() == {"status": "verified", "checks": 3, "batch": None, "cause": None}
    assert cut.run.names("witnesses") == []


def test_a_checkpoint_inside_a_step_has_a_witness_for_after_a_kill(folder):
    def killed_once_the_witness_is_stored(*_):
        while not rig.run.names("witnesses"):
            pass
        raise Killed

    rig = Rig(folder, UNCUT | {"checkpoint": {"every_batches": 4}}, troubled({7: killed_once_the_witness_is_stored}))
    rig.finish()
    assert (rig.view().exactness.status, rig.view().exactness.checks) == ("verified", 1)


def test_a_pause_is_checked_unless_the_settings_are_changed(folder):
    rig = Rig(folder, UNCUT, troubled({3: lambda *_: rig.pause(), 8: lambda *_: rig.pause()}))
    rig.drive()
    rig.resume({"name": "renamed"})
    rig.drive()
    rig.resume({"optimizer": {"lr": 0.5}})
    rig.finish()
    assert (rig.view().exactness.status, rig.view().exactness.checks) == ("verified", 1)


@pytest.mark.parametrize("cause", BROKEN)
def test_a_mismatch_says_what_differed_first_and_the_run_goes_on(folder, cause):
    rig = ProjectRig(folder, HIDDEN + BROKEN[cause], CUT)
    assert rig.hash() != ProjectRig(folder, HIDDEN + BROKEN[cause], UNCUT).hash()
    found = rig.exactness()
    assert (found.status, found.batch, found.checks) == ("broken", 5, 3)
    assert found.cause.startswith(cause)
    assert rig.warnings() == [f"This run did not resume exactly at batch 5, and continues. {found.cause}"]


def test_one_changed_row_of_a_file_is_noticed_though_no_batch_has_used_it_yet(folder, tmp_path):
    source = f"""
        class Mine(Base):
            def build_datasets(self):
                numbers = np.loadtxt({str(tmp_path / "rows")!r}).tolist()
                return {{"train": points(40, 1), "test": [(torch.ones(4) * number, 0) for number in numbers]}}
    """
    (tmp_path / "rows").write_text("1\n2\n3\n")
    rig = ProjectRig(folder, source, CUT)
    rig.deliver("TrainActivity", rig.plan().train_payload())
    (tmp_path / "rows").write_text("1\n2\n4\n")
    rig.finish()
    assert rig.exactness().cause.startswith("The data differs: the test split")


def test_a_mismatch_names_what_changed_beside_it(folder, monkeypatch):
    class Drifting(Tiny):
        def after_forward(self, model, loss):
            return loss * len(devices.cpu_model())

    monkeypatch.setattr(devices, "cpu_model", lambda: "AMD EPYC")
    rig = Rig(folder, CUT, Drifting)
    rig.deliver("TrainActivity", rig.plan().train_payload())
    monkeypatch.setattr(devices, "cpu_model", lambda: "Intel Xeon")
    monkeypatch.setattr(torch, "__version__", "9.9")
    rig.finish()
    cause = rig.view().exactness.cause
    assert "to 9.9, cpu_model from AMD EPYC to Intel Xeon." in cause
    assert cause.endswith(exactness.PORTABLE_ADVICE)


def test_times_and_caches_raise_no_false_alarm(folder):
    source = """
        import time, uuid
        class Cached:
            def __init__(self):
                self.rows, self.made, self.settings = points(40, 1), time.time(), {"name": str(uuid.uuid4())}
                self.cache = np.frombuffer(os.urandom(160), np.uint8).copy()
            def __len__(self):
                return 40
            def __getitem__(self, index):
                self.cache[index] = 0
                return (*self.rows[index], time.time())
        class Mine(Base):
            def build_datasets(self):
                return {"train": Cached()}
            def loss(self, model, batch):
                self.last_seen = time.time()
                return super().loss(model, batch[:2])
    """
    rig = ProjectRig(folder, source, CUT)
    rig.finish()
    assert (rig.exactness().status, rig.warnings()) == ("verified", [])


def test_a_failure_in_the_batch_ahead_is_left_to_the_next_step(folder):
    class FailingOnce(Tiny):
        failures = [ValueError("not yet")]

        def after_forward(self, model, loss):
            if self._recipe_context.cursor.batch == 4 and self.failures:
                raise self.failures.pop()
            return loss

    rig = Rig(folder, CUT, FailingOnce)
    assert rig.finish() == Rig(folder, UNCUT).finish()
    assert "not yet" not in rig.log()
    assert rig.view().exactness.checks == 2


def test_a_damaged_witness_leaves_the_resume_unchecked(folder):
    rig = Rig(folder, {"step": {"batches": 10}})
    rig.deliver("TrainActivity", rig.plan().train_payload())
    (name,) = rig.run.names("witnesses")
    folder.write(rig.run.key(f"witnesses/{name}"), b"{")
    rig.finish()
    assert rig.view().exactness.status == "unchecked"


def test_a_search_shows_what_its_trials_found(folder):
    class Forgetful(Tiny):
        calls = 0

        def after_forward(self, model, loss):
            self.calls += 1  # which is saved only for uploaded code
            return loss * self.calls

    search = {
        "searcher": "grid",
        "metric": "loss",
        "space": {"optimizer.lr": {"type": "categorical", "vals": [0.1, 0.01]}},
    }
    rig = SearchRig(folder, CUT | {"data": {"validation": 0.2}, "search": search}, Forgetful)
    rig.drive()
    assert rig.view().exactness.status == "broken"
    assert any("-t1 did not resume exactly at batch 5" in warning for warning in rig.view().warnings)
