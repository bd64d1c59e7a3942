"""A trial's TensorBoard writer, reducers, checkpoint hooks, batch samplers and training metrics, in this process."""

import io
import itertools
import textwrap

import pytest
from PIL import Image

from steptrain.runs import checkpoints
from steptrain.spec import merge
from steptrain.training.loop import Loop
from tests.support.project_rig import UNCUT, ProjectRig
from tests.support.rig import Killed

# A sample is its features, its class and its number. Training has 40 of them, and validation 21.
TRIAL = """
from determined import pytorch
from determined.tensorboard.metric_writers.pytorch import TorchWriter


def numbered(count):
    return TensorDataset(*points(count, count).tensors, torch.arange(count))


class Plain(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 2)))
        self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters(), 0.05))
    def build_training_data_loader(self):
        return pytorch.DataLoader(numbered(40), batch_size=8, shuffle=True)
    def build_validation_data_loader(self):
        return pytorch.DataLoader(numbered(21), batch_size=8)
    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := F.cross_entropy(self.model(batch[0]), batch[1]))
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}
    def evaluate_batch(self, batch):
        return {"loss": F.cross_entropy(self.model(batch[0]), batch[1])}
"""


def trial_rig(store, source, changes=None):
    spec = {"determined": {"metric": "loss"}, "monitor": {"metric": "loss"}}
    return ProjectRig(store, TRIAL + textwrap.dedent(source), merge(spec, changes or {}))


def images(rig):
    rows = checkpoints.newest_manifest(rig.run, rig.now).books.files.read(rig.run)[0]
    return [
        (row["name"], row["batch"], rig.run.store.read(checkpoints.file_key(rig.run, row["sha256"]))) for row in rows
    ]


@pytest.fixture
def exact(folder, monkeypatch):
    """Trains uncut, cut after each batch of any kind, and killed every few batches. Returns the cut run."""

    def train(source, changes):
        whole = trial_rig(folder, source, merge(UNCUT, changes))
        expected = whole.finish()
        cut = trial_rig(folder, source, merge({"step": {"seconds": 1e-9}}, changes))
        assert (cut.finish(), images(cut)) == (expected, images(whole))
        assert cut.exactness().status == "verified"
        assert sum(name == "EvaluateActivity" for name, _ in cut.calls) > 1

        killed = trial_rig(folder, source, merge({"checkpoint": {"every_batches": 2}}, changes))
        calls, advance = itertools.count(1), Loop.advance

        def advance_or_die(*arguments):
            advance(*arguments)
            if next(calls) in (3, 7, 13):
                raise Killed

        with monkeypatch.context() as patch:
            patch.setattr(Loop, "advance", advance_or_die)
            assert (killed.finish(), images(killed)) == (expected, images(whole))
        assert sum(name == "RetryActivity" for name, _ in killed.calls) == 3
        return cut

    return train


def test_training_metrics_and_the_writer_reach_the_curves_and_images(exact):
    source = """
        class Report(pytorch.PyTorchCallback):
            def __init__(self, context):
                self.context = context
            def on_validation_end(self, metrics):
                self.context.get_tensorboard_writer().add_scalars("seen", metrics)

        class Mine(Plain):
            def __init__(self, context):
                super().__init__(context)
                context.experimental.disable_dataset_reproducibility_checks()
                self.old = TorchWriter()
                self.old.add_scalar("early", 1, 0)
            def build_callbacks(self):
                return {"report": Report(self.context)}
            def train_batch(self, batch, epoch_idx, batch_idx):
                self.writer = self.context.get_tensorboard_writer()
                self.old.add_scalar("twice", 2 * batch_idx, batch_idx)
                if batch_idx == 3:
                    self.writer.add_image("weights", self.model[0].weight[None], batch_idx)
                more = {"place": batch_idx, "rates": [1.0, 2.0], "note": "text", "ragged": [[1], [2, 3]]}
                return super().train_batch(batch, epoch_idx, batch_idx) | more
            def evaluate_batch(self, batch):
                self.old.writer.add_images("inputs", batch[0].view(-1, 1, 2, 2))
                return super().evaluate_batch(batch)
    """
    rig = exact(source, {"epochs": 1, "monitor": {"every_batches": 3}, "determined": {"aggregation_frequency": 2}})
    for row, place in zip(rig.metrics(), (1, 2), strict=True):
        expected = {"place": place, "twice": 2 * place, "rates": 1.5, "seen/loss": row["validation"]["loss"]}
        assert row["logged"] == expected
    sizes = [(name, batch, Image.open(io.BytesIO(data)).size) for name, batch, data in images(rig)]
    assert sizes == [("inputs", 3, (16, 2)), ("weights", 4, (4, 8)), ("inputs", 5, (16, 2))]
    early, note, ragged = rig.warnings()
    assert early.startswith("The TensorBoard writer's early is left out")
    assert note == "The trial's metric note is left out, since it is not one number."
    assert ragged == note.replace("note", "ragged")


REDUCING = """
    class Extremes(pytorch.MetricReducer):
        def __init__(self):
            self.reset()
        def reset(self):
            self.count, self.most = 0, torch.tensor(0)
        def update(self, numbers):
            self.count, self.most = self.count + len(numbers), torch.maximum(self.most, numbers.max())
        def per_slot_reduce(self):
            return self.count, self.most
        def cross_slot_reduce(self, per_slot_metrics):
            ((count, most),) = per_slot_metrics
            return {"count": count, "most": most}

    class Mine(Plain):
        def __init__(self, context):
            super().__init__(context)
            self.extremes, self.random = context.wrap_reducer(Extremes()), np.random.default_rng(1)
            self.median = context.wrap_reducer(lambda parts: torch.cat(parts).median(), "median", for_training=False)
            self.noise = context.wrap_reducer(sum, name="noise", for_training=False)
            self.losses = context.wrap_reducer(lambda losses: sum(losses) / len(losses), "mean", for_validation=False)
        def train_batch(self, batch, epoch_idx, batch_idx):
            self.extremes.update(batch[2])
            self.losses.update((metrics := super().train_batch(batch, epoch_idx, batch_idx))["loss"])
            return metrics
        def evaluate_batch(self, batch):
            self.extremes.update(batch[2])
            self.median.update(batch[2] ** 2)
            self.noise.update(self.random.random() + random.random())
            return super().evaluate_batch(batch)
"""


def test_reducers_see_each_batch_of_their_stage_once(exact):
    rig = exact(REDUCING, {"epochs": 2, "monitor": {"metric": "median"}, "determined": {"metric": "median"}})
    first, last = rig.metrics()
    for row in (first, last):
        assert row["logged"] == pytest.approx({"count": 40, "most": 39, "mean": row["loss"]})
        assert row["validation"].keys() == {"count", "most", "median", "noise", "loss"}
        assert [row["validation"][name] for name in ("count", "most", "median")] == [21, 20, 100]
    assert rig.now.result.metrics["validation"] == last["validation"]
    assert rig.warnings() == []


def test_training_reducers_are_also_reduced_for_each_row_of_batches(folder):
    source = (
        REDUCING + "        def build_training_data_loader(self):\n            return pytorch.DataLoader(numbered(60))"
    )
    rig = trial_rig(folder, source, {"epochs": 1})
    rig.finish()
    assert [row["logged"]["count"] for row in rig.metrics()] == pytest.approx([50, (50 * 50 + 10 * 10) / 60])


def test_what_a_hook_adds_to_a_checkpoint_comes_back(exact):
    source = """
        class Keeper(pytorch.PyTorchCallback):
            def __init__(self, trial):
                self.trial = trial
            def on_checkpoint_save_start(self, checkpoint):
                assert len(checkpoint["optimizers_state_dict"]) == 1
                checkpoint["tally"] = self.trial.tally.getvalue()
            def on_checkpoint_load_start(self, checkpoint):
                self.trial.tally.write(checkpoint["tally"])
                del checkpoint["models_state_dict"][0]["0.bias"]
            def on_checkpoint_write_end(self, checkpoint_dir):
                saved = torch.load(f"{checkpoint_dir}/state_dict.pth")
                assert torch.equal(saved["models_state_dict"][0]["0.bias"], self.trial.model[0].bias)
                with open(f"{checkpoint_dir}/tally.txt", "w") as file:
                    file.write(saved["tally"])

        class Mine(Plain):
            def __init__(self, context):
                import io
                super().__init__(context)
                self.tally = io.StringIO()  # which only the hooks can save
            def build_callbacks(self):
                return {"keeper": Keeper(self)}
            def train_batch(self, batch, epoch_idx, batch_idx):
                self.optimizer.param_groups[0]["lr"] = 0.1 / (self.tally.write("x") + self.tally.tell())
                return super().train_batch(batch, epoch_idx, batch_idx)
    """
    rig = exact(source, {"batches": 6})
    assert rig.metrics()[-1]["lr"] == 0.1 / 7
    files, changes = rig.warnings()
    assert files.startswith("Files that a callback writes into the checkpoint's folder are not kept")
    assert changes.startswith("on_checkpoint_load_start changes the checkpoint's models_state_dict")


SAMPLING = """
    class Growing:
        '''Shuffled batches of 1, 2, 3... samples, and one more of them in each pass.'''
        def __init__(self, count):
            self.count = count
        def __len__(self):
            return self.count
        def __iter__(self):
            sizes, self.count = [*range(1, self.count + 1)], self.count + 1
            return iter(torch.randperm(sum(sizes)).split(sizes))

    class Sampling(Plain):
        def build_training_data_loader(self):
            return pytorch.DataLoader(numbered(40), batch_sampler=Growing(3))
        def build_validation_data_loader(self):
            return pytorch.DataLoader(numbered(21), batch_sampler=[[20], [0, 1, 2], [4, 9]])
        def train_batch(self, batch, epoch_idx, batch_idx):
            assert self.context.is_epoch_end() == (batch_idx in (2, 6))
            return super().train_batch(batch, epoch_idx, batch_idx) | {"number": batch[2].float()}
"""


def test_batch_samplers_make_the_batches(exact):
    source = """
    class Mine(Sampling):
        def evaluate_batch(self, batch, batch_idx):
            return super().evaluate_batch(batch) | {"number": batch[2].double(), "places": batch_idx}
        def evaluation_reducer(self):
            return {"places": pytorch.Reducer.SUM}
    """
    rows = exact(SAMPLING + source, {"epochs": 2}).metrics()
    assert [row["batch"] for row in rows] == [3, 7]
    assert [row["logged"]["number"] for row in rows] == pytest.approx([2.5, 4.5])
    assert (rows[0]["validation"]["number"], rows[0]["validation"]["places"]) == (6, 3)


def test_evaluate_full_dataset_gets_the_batch_samplers_batches_and_may_use_reducers(folder):
    source = """
    del Plain.evaluate_batch

    class Mine(Sampling):
        def __init__(self, context):
            super().__init__(context)
            self.largest = context.wrap_reducer(max, "largest", for_training=False)
        def evaluate_full_dataset(self, data_loader):
            for batch in data_loader:
                self.largest.update(len(batch[0]))
            return {"loss": len(data_loader)}
    """
    assert trial_rig(folder, SAMPLING + source, {"epochs": 1}).finish()[0].metrics["validation"] == {
        "loss": 3,
        "largest": 3,
    }


@pytest.mark.parametrize(
    ("when_built", "in_a_batch", "message"),
    [
        ("", "context.get_tensorboard_writer().add_graph", "The TensorBoard writer's add_graph is a part"),
        ("context.get_tensorboard_path()", "", "context.get_tensorboard_path is a part"),
        ("context.experimental.use_amp()", "", "context.experimental.use_amp is a part"),
        ("from determined.pytorch import samplers", "", "determined.pytorch.samplers is a part"),
        ("context.wrap_reducer(3)", "", "wrap_reducer takes a function or a MetricReducer object, not 3"),
        ("context.wrap_reducer(len)", "", "the reducer with name=None returned a int"),
        ("context.wrap_reducer(len, 'loss')", "", "both a reducer and the trial's evaluation give loss"),
        ("", "context.wrap_reducer(len, 'late')", "wrap_reducer is called too late"),
        ("self.build_callbacks = lambda: {'a': Reading()}", "", "The checkpoint's rng_state, in this hook, is a part"),
        (
            "self.build_training_data_loader = lambda: pytorch.DataLoader(numbered(9), batch_size=None)",
            "",
            "a DataLoader with neither a batch_size nor a batch_sampler is a part",
        ),
    ],
)
def test_what_is_lacking_or_misused_fails_by_name(folder, when_built, in_a_batch, message):
    source = f"""
        class Reading(pytorch.PyTorchCallback):
            def on_checkpoint_save_start(self, checkpoint):
                checkpoint["rng_state"]

        class Mine(Plain):
            def __init__(self, context):
                super().__init__(context)
                {when_built}
            def train_batch(self, batch, epoch_idx, batch_idx):
                context = self.context
                {in_a_batch}
                return super().train_batch(batch, epoch_idx, batch_idx)
    """
    rig = trial_rig(folder, source, {"epochs": 1})
    rig.drive()
    assert message in rig.now.error.message
