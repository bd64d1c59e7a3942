"""A LightningModule's data, checkpoint hooks, logger, search, export and prediction, and what is refused."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import steptrain
from steptrain.errors import InputError
from steptrain.spec import merge
from steptrain.training.adapters.lightning.data import batches_in
from steptrain.training.adapters.tensorboard import SummaryWriter
from steptrain.training.inference.evaluate import evaluate
from steptrain.training.inference.predict import predict
from steptrain.training.inference.trained import Trained
from tests.support.lightning_rig import WITH_DATA, assert_like_lightning, imported, lightning_rig, source_of
from tests.support.project_rig import CUT, UNCUT, project_files
from tests.support.search_rig import SearchRig
from tests.support.server import Server
from tests.support.shelf import Shelf

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("frozen_heap"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]

EXAMPLE = Path(__file__).parents[4] / "examples" / "lightning"
NET = {"recipe": {"name": "train.py:Net"}}
LOADERS = {
    "sampler": "DataLoader(self.train, 8, sampler=list(range(36, 4, -1)), drop_last=True)",
    "batch sampler": "DataLoader(self.train, batch_sampler=[[3, 1], [7, 8, 9, 30], [2]])",
    "collate": "DataLoader(self.train, 8, collate_fn=lambda rows: torch.utils.data.default_collate(rows[::2]))",
    "index lists": "DataLoader(self.train, None, sampler=torch.utils.data.BatchSampler(range(37), 8, False))",
    "whole batches": "DataLoader([self.train[start : start + 9] for start in (0, 9, 18)], batch_size=None)",
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gives_the_batches_that_it_gives_the_trainer(folder, name):
    module = f"""
    class Data(Data):
        def train_dataloader(self):
            return {LOADERS[name]}
    class Mine(Plain): pass
    """
    assert_like_lightning(lightning_rig(folder, module, CUT), module)


def test_a_data_module_from_datasets(folder):
    module = """
    def Data():
        return L.LightningDataModule.from_datasets(points(37, 1), points(21, 2), batch_size=37)
    class Mine(Plain): pass
    """
    assert_like_lightning(lightning_rig(folder, module, UNCUT), module)


def test_a_stream_and_a_length_in_batches(folder):
    module = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (points(37, 1)[index] for index in range(37))
    class Data(Data):
        def train_dataloader(self):
            return DataLoader(Stream(), 8)
    class Mine(Plain): pass
    """
    assert_like_lightning(lightning_rig(folder, module, CUT | {"batches": 10}), module, max_steps=10)


def test_the_checkpoint_hooks_carry_what_no_walk_finds(folder):
    module = """
    class Mine(Plain):
        def on_train_start(self):
            torch.hidden = 1.0
        def training_step(self, batch, batch_idx):
            torch.hidden += 0.1
            return super().training_step(batch, batch_idx) * torch.hidden
        def on_save_checkpoint(self, checkpoint):
            checkpoint["hidden"] = torch.hidden
        def on_load_checkpoint(self, checkpoint):
            torch.hidden = checkpoint["hidden"]
    """
    assert_like_lightning(lightning_rig(folder, module, CUT), module)
    del torch.hidden


def test_the_loggers_scalars_and_images_go_to_the_run(folder):
    module = """
    class Mine(Plain):
        def on_train_epoch_end(self):
            self.logger.experiment.add_scalar("epoch_squared", self.current_epoch**2, self.global_step)
            self.logger.experiment.add_images("samples", torch.rand(2, 3, 5, 6), self.current_epoch)
        def on_validation_epoch_end(self):
            self.logger.log_metrics({"val_loss": -1})  # which is not the one that monitors follow
    """
    rig = lightning_rig(folder, module, CUT)
    assert [row["logged"]["epoch_squared"] for row in rig.finish()[2]] == [0, 1, 4]
    assert rig.now.result.best.value > 0
    files = rig.newest().manifest.books.files.tail
    assert [(each["name"], each["batch"]) for each in files] == [("samples", 5), ("samples", 10), ("samples", 15)]


def test_what_is_written_to_the_log_dir_is_kept_or_warned_of(folder):
    module = """
    class Mine(Plain):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_step in (3, 15):
                os.makedirs(f"{self.logger.log_dir}/notes", exist_ok=True)
                np.savetxt(f"{self.trainer.log_dir}/notes/step.txt", [self.global_step], "%d")
        def test_step(self, batch, batch_idx):
            np.save(f"{self.logger.log_dir}/scores", self(batch[0]))
    """
    rig = lightning_rig(folder, module, CUT)
    rig.finish()
    found = [(each["name"], each["batch"], each["size"]) for each in rig.newest().manifest.books.files.tail]
    assert found == [("notes/step.txt", 4, 2), ("notes/step.txt", 15, 3)]
    assert rig.warnings() == ["The files that the test stage writes to log_dir are not kept."]


def test_a_histogram_is_drawn():
    images = {}
    writer = SummaryWriter("Lightning", None, images.__setitem__)
    writer.add_histogram("weights", torch.tensor([[-1.0, -1.0], [3.0, torch.nan]], requires_grad=True), 7)
    writer.add_histogram("nothing", np.array([np.inf]))
    heights = {name: (np.array(image)[:112, ::4] < 255).sum(0).tolist() for name, image in images.items()}
    assert heights == {"weights": [110, *[0] * 62, 55], "nothing": [0] * 64}


@pytest.mark.parametrize(
    ("method", "changes", "said"),
    [
        ("def on_train_epoch_start(self): self.trainer.save_checkpoint('x')", {}, "trainer.save_checkpoint is a part"),
        ("def on_fit_start(self): self.logger.experiment.add_graph(self)", {}, "writer's add_graph is a part"),
        ("def validation_epoch_end(self, outputs): pass", {}, "validation_epoch_end is a part"),
        ("def on_train_batch_start(self, *_): return -1", {}, "returning -1"),
        ("def on_train_batch_end(self, *_): self.log('x', torch.ones(2))", {}, "takes one number"),
        ("def configure_optimizers(self): return None", {}, "configure_optimizers must return"),
        ("def on_train_epoch_start(self): self.trainer.accumulate_grad_batches = 2", {}, "Setting trainer.accumulate"),
        ("def on_train_epoch_end(self): self.trainer.optimizers[0] = self.configure_optimizers()", {}, "Replacing"),
        ("def configure_callbacks(self): return callbacks.LearningRateFinder()", {}, "LearningRateFinder cannot run"),
        ("def configure_callbacks(self): return callbacks.ModelPruning('l1_unstructured')", {}, "ModelPruning, whose"),
        ("def configure_gradient_clipping(self, *_): pass", {"clip_norm": 1}, "clip_norm: the module"),
        (
            "def train_dataloader(self): return type('Own', (DataLoader,), {'__iter__': iter})(points(8, 1))",
            {"recipe": {"datamodule": None}},
            "Own, a DataLoader with its own __iter__",
        ),
        (
            "pass\ntrainer = L.Trainer()\nclass Net(L.LightningModule): pass\ntrainer.fit(Net())",
            NET,
            "Trainer.fit would",
        ),
        (
            "def train_dataloader(self): return DataLoader(Ones(), 8)\n"
            "    def training_step(self, batch): self.trainer.is_last_batch\n"
            "class Ones(torch.utils.data.IterableDataset): __iter__ = lambda _: itertools.repeat(1)",
            {"recipe": {"datamodule": None}, "batches": 2},
            "is_last_batch is not known",
        ),
        (
            "def configure_optimizers(self): return Deaf(self.parameters())\n"
            "class Deaf(torch.optim.SGD): step = lambda self, closure=None: None",
            {},
            "Deaf.step never calls the closure",
        ),
        ("pass", {"recipe": {"args": {"rate": 1}}}, "unexpected keyword argument 'rate'"),
        ("pass", {"recipe": {"datamodule": None}}, "has no train_dataloader"),
        ("pass", {"recipe": {"datamodule": "train.py:Plain"}}, "must be a LightningDataModule"),
        ("pass", {"recipe": "train.py:Base"}, "only a LightningModule takes one"),
    ],
)
def test_anything_else_fails_by_name(folder, method, changes, said):
    rig = lightning_rig(folder, f"class Mine(Plain):\n    {method}", changes)
    rig.drive()
    assert said in rig.now.error.message


def test_a_search_varies_the_arguments_of_both_constructors(folder):
    code = Shelf(folder).bundle(project_files(source_of("class Mine(Plain): pass")))
    values = {"recipe.args.lr": [1e-6, 0.1], "recipe.datamodule.args.size": [8, 19]}
    space = {key: {"type": "categorical", "vals": each} for key, each in values.items()}
    spec = {
        "code": code,
        "recipe": "train.py:Mine",
        "search": {"searcher": "grid", "metric": "val_loss", "space": space},
    }
    rig = SearchRig(folder, merge(spec, WITH_DATA), allow_code=True)
    rig.drive()
    trials = rig.view().trials
    assert rig.now.state == "completed", (rig.failure, rig.now.error)
    winner = next(trial for trial in trials if trial.id == rig.now.result.best_trial)
    assert winner.hyperparameters["recipe.args.lr"] == 0.1
    assert sorted(rig.trial(number).view().progress.batches_done for number in range(1, 5)) == [6, 6, 15, 15]


def test_predict_step_gets_the_predict_loader_or_arrays(folder, tmp_path):
    module = """
    class Mine(Plain):
        def predict_step(self, batch, batch_idx):
            return self(batch.view(-1).view(-1, 4)).argmax(1)
    """
    rig, classes = lightning_rig(folder, module, UNCUT), imported(module)
    rig.finish()
    (model := classes["Mine"]()).load_state_dict(rig.weights())
    inputs = classes["points"](19, 3).tensors[0]
    np.save(tmp_path / "inputs.npy", np.asfortranarray(inputs.numpy().astype(">f8")))
    trained = Trained(rig.newest().model, Shelf(folder).fetch)
    expected = [{"prediction": label} for label in model(inputs).argmax(1).tolist()]
    assert list(predict(trained, [])) == list(predict(trained, [tmp_path / "inputs.npy"])) == expected
    with pytest.raises(InputError, match="npy array of numbers"):
        list(predict(trained, [Path(__file__)]))
    for array, said in [(np.zeros((0, 4)), "holds no inputs"), (np.zeros((3, 8)), "6 predictions for 3 inputs")]:
        np.save(tmp_path / "wrong.npy", array)
        with pytest.raises(InputError, match=said):
            list(predict(trained, [tmp_path / "wrong.npy"]))


def test_the_example_trains_on_a_host_and_its_weights_load_strictly(tmp_path):
    with Server(tmp_path / "host", {}) as server:
        run = steptrain.Client(server.url, server.home.key()).start(EXAMPLE / "spirals.yaml").wait(400)
        assert (run.error, run.warnings) == (None, [])
        assert run.result["metrics"]["test"]["test_acc"] > 0.9
        weights = safetensors.torch.load_file(run.export(tmp_path / "spirals.safetensors"))
    runpy.run_path(str(EXAMPLE / "lit.py"))["Net"]().load_state_dict(weights, strict=True)


def test_files_go_to_the_constructor_that_has_an_argument_of_their_name(folder):
    module = """
    import pathlib
    class Data(Data):
        def __init__(self, folder: pathlib.Path):
            super().__init__(int((folder / "size.txt").read_text()))
    class Mine(Plain):
        def __init__(self, folder="./data"):
            super().__init__(float(pathlib.Path(folder + "/rate.txt").read_text()))
    """
    files = {"folder": Shelf(folder).bundle({"size.txt": b"19", "rate.txt": b"0"})}
    rig = lightning_rig(folder, module, CUT | {"files": files})
    rig.finish()
    assert rig.view().progress.batches_done == 6
    torch.testing.assert_close(dict(rig.weights()), dict(imported(module)["Plain"]().state_dict()))
    for changes, said in [
        ({"files": {"other": files["folder"]} | files}, "files.other: no constructor"),
        ({"files": files, "recipe": {"args": {"folder": "data"}}}, "folder is given by files too"),
    ]:
        (rig := lightning_rig(folder, module, changes)).drive()
        assert said in rig.now.error.message


def test_eval_and_predict_use_the_trained_layers_that_setup_makes(folder):
    module = """
    class Mine(Plain):
        def setup(self, stage):
            self.net = network(4, 8, 2)
    """
    rig = lightning_rig(folder, module, UNCUT)
    rig.finish()
    (model := imported(module)["Mine"]()).load_state_dict(rig.weights())
    trained = Trained(rig.newest().model, Shelf(folder).fetch)
    found = torch.tensor([row["prediction"] for row in predict(trained, [])])
    torch.testing.assert_close(found, model(imported(module)["points"](19, 3).tensors[0]))
    scores = evaluate(trained, None, {})
    assert (scores["samples"], scores["metrics"]) == (21, rig.now.result.metrics)


def test_a_split_that_setup_draws_again_for_the_test_holds_no_training_sample(folder):
    module = """
    class Data(Data):
        def setup(self, stage):
            self.train, self.validation, self.test = random_split(points(40, 1), [24, 8, 8])
    class Mine(Plain):
        def on_train_start(self):
            self.trained_on = set(self.trainer.datamodule.train.indices)
        def validation_step(self, batch, batch_idx):
            self.log("valid_loss", abs(self.current_epoch - 1))
        def test_step(self, batch, batch_idx):
            self.log("leaked", len(self.trained_on & set(self.trainer.datamodule.test.indices)))
    """
    result = lightning_rig(folder, module, UNCUT).finish()[0]
    assert (result.metrics["test"], result.best.epoch) == ({"leaked": 0}, 2)


def test_what_has_no_effect_gets_a_warning(folder):
    module = """
    class Data(Data):
        def teardown(self, stage): pass
    class Mine(Plain):
        def configure_callbacks(self):
            return callbacks.ModelCheckpoint(monitor="val_acc", every_n_epochs=2)
        def on_train_start(self):
            self.logger.experiment.add_image("first", torch.rand(3, 5, 5))
        def on_train_end(self):
            self.logger.log_metrics({"last": 1})
    """
    rig = lightning_rig(folder, module, UNCUT | {"monitor": {"every_batches": 2}, "micro_batch_size": 4})
    rig.finish()
    warnings = " ".join(rig.view().warnings)
    for said in ("Data.teardown", "val_acc is not", "period is not", "image first", "logged last", "batch size of 8"):
        assert said in warnings


def test_arrays_of_other_types_are_read_or_refused_by_name(tmp_path):
    file, values = tmp_path / "inputs.npy", np.array([[0, 1], [1, 1], [1, 0]])
    for given, read in {"<f2": torch.float32, ">i4": torch.int32, "u1": torch.uint8, "?": torch.bool}.items():
        np.save(file, values.astype(given))
        assert [(each.dtype, each.tolist()) for each in batches_in([file], 2)] == [
            (read, [[0, 1], [1, 1]]),
            (read, [[1, 0]]),
        ]
    whole, spoiled = file.read_bytes(), []
    for array in (values.astype(object), values.astype(str), values.astype(complex), np.float64(1)):
        np.save(file, array)
        spoiled.append(file.read_bytes())
    for content in (*spoiled, whole[:-2], whole[:20], b""):
        file.write_bytes(content)
        with pytest.raises(InputError, match=r"inputs\.npy (is not a|holds no)"):
            list(batches_in([file], 2))
