"""What checkpoints hold of the loose state, and what a changed run takes from it."""

from steptrain.training import codec
from tests.support.project_rig import CUT, UNCUT, ProjectRig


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
