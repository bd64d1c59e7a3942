"""What a recipe logs is kept once, and its epoch hooks are called once, however the run is cut."""

import io

import pytest
from PIL import Image

from steptrain.runs import checkpoints
from steptrain.training.recipes import imports, logbook
from tests.support.project_rig import CUT, ProjectRig, exact, failure, finished, on_two_workers
from tests.support.rig import HookedStore, Killed

LOGGING = """
    class Mine(Base):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            self.log("place", self.progress.batch)
            return {"loss": loss, "twice": 2 * loss, "labels": batch[1].repeat(2)}

        def on_epoch_end(self, model, metrics):
            self.log("gap", metrics["loss"] - metrics["train_loss"])
            self.log_image("weights", model[0].weight)
            with open("note.txt", "w") as note:
                note.write(f"{self.progress.epoch} {self.progress.batch} {self.progress.batch_in_epoch}")
            self.log_file("note", "note.txt")
            self.log_file("note", "note.txt")
"""
LONG = {"epochs": 11}


def files(rig):
    rows = checkpoints.newest_manifest(rig.run, rig.now).books.files.read(rig.run)[0]
    return [
        (row["name"], row["batch"], rig.run.store.read(checkpoints.file_key(rig.run, row["sha256"]))) for row in rows
    ]


def assert_logged(rig):
    (batch,), epochs = rig.metrics("batch"), rig.metrics("epoch")
    assert batch["logged"] == pytest.approx({"place": 24.5, "twice": 2 * batch["loss"]})
    for number, row in enumerate(epochs):
        gap = row["validation"]["loss"] - row["loss"]
        assert row["logged"] == pytest.approx({"place": 5 * number + 2, "twice": 2 * row["loss"], "gap": gap})
    assert files(rig)[1::2] == [("note", 5 * n + 5, f"{n} {5 * n + 5} 5".encode()) for n in range(11)]
    assert Image.open(io.BytesIO(files(rig)[0][2])).size == (4, 8)


def test_logged_numbers_are_averaged_like_the_loss_and_files_are_kept_once(folder):
    rig = exact(folder, LOGGING, LONG | {"micro_batch_size": 3}, {"step": {"batches": 13}})
    assert_logged(rig)
    assert files(rig.fork()) == files(rig)


def test_a_retry_neither_doubles_nor_loses_what_was_logged(folder):
    doomed = ["-b26-", "-b13-"]

    def die(_verb, key):
        if doomed and doomed[-1] in key and "checkpoints/" in key:
            doomed.pop()
            raise Killed

    rig = ProjectRig(folder, LOGGING, LONG | {"step": {"batches": 13, "epochs": None}})
    rig.finish(HookedStore(folder, die))
    assert not doomed
    assert_logged(rig)


@pytest.mark.slow
def test_two_workers_log_the_mean_of_both_whatever_the_cut(process_store, warm):
    cut, whole = (on_two_workers(process_store, warm, LOGGING, LONG | {"step": {"batches": n}}) for n in (13, 99))
    assert_logged(cut)
    assert cut.metrics() == whole.metrics()


@pytest.mark.parametrize("step", [{"epochs": 1}, {"batches": 4}, {"seconds": 1e-9}])
@pytest.mark.parametrize("splits", [["train"], ["train", "validation"]])
def test_each_epoch_hook_is_called_once(folder, tmp_path, step, splits):
    source = f"""
        class Mine(Base):
            def build_datasets(self):
                return dict.fromkeys({splits}, points(16, 1))

            def on_epoch_start(self, model):
                print("start", self.progress.epoch, file=open({str(tmp_path / "calls")!r}, "a"), flush=True)

            def on_epoch_end(self, model, metrics):
                print("end", self.progress.epoch, file=open({str(tmp_path / "calls")!r}, "a"), flush=True)
    """
    finished(folder, source, {"step": step})
    assert (tmp_path / "calls").read_text().splitlines() == [f"{at} {n}" for n in range(3) for at in ("start", "end")]


def test_what_an_epoch_hook_changes_and_draws_survives_a_cut(folder):
    source = """
        class Mine(Base):
            def on_epoch_start(self, model):
                self.offset = torch.randn(4)
                model[0].requires_grad_(self.progress.epoch > 0)

            def shift(self, model):
                return self.offset
    """
    exact(folder, source, cut=CUT)


def test_a_recipes_own_log_and_progress_keep_working(folder):
    source = """
        class Talks:
            def log_file(self):
                return "the mixin's"

        class Mine(Base, Talks):
            def shift(self, model):
                if not hasattr(self, "log"):
                    self.log, self.progress = [], 0
                self.log.append(self.progress)
                self.progress += 1
                assert self.log_file() == "the mixin's" and self.log == list(range(self.progress))
                return self.reduce(torch.zeros(2))

            def reduce(self, values):
                return values.sum()
    """
    assert exact(folder, source).hash() == finished(folder, "Mine = Base").hash()


@pytest.mark.parametrize(
    "call", ["log('x', torch.ones(2))", "log('x', 'one')", "log(3, 1)", "log_image('x', torch.ones(2, 9, 9))"]
)
def test_logging_the_wrong_thing_names_the_method(folder, call):
    source = f"class Mine(Base):\n    def shift(self, model):\n        self.{call}"
    assert f"the recipe's {call.partition('(')[0]}" in failure(folder, source)


def test_past_the_limits_the_run_goes_on_with_a_warning(folder, monkeypatch):
    monkeypatch.setattr(logbook, "_MAX_FILES", 2)
    source = """
        class Mine(Base):
            def after_update(self, model):
                for number in range(101):
                    self.log(f"n{number}", 1)
                self.log_image("weights", model[0].weight)
    """
    rig = finished(folder, source, {"epochs": 1})
    assert (len(rig.metrics()[0]["logged"]), len(files(rig))) == (100, 2)
    assert sum("a run may log" in warning for warning in rig.warnings()) == 2


def test_another_librarys_name_for_a_hook_gets_a_warning(folder):
    rig = finished(folder, "class Mine(Base):\n    def on_train_epoch_end(self):\n        pass", {"epochs": 1})
    assert "Did you mean on_epoch_end?" in rig.warnings()[0]


def test_logging_leaves_the_process_fit_for_the_next_step(folder):
    finished(folder, LOGGING, {"epochs": 1})
    assert imports.forget()


def test_a_run_that_ends_inside_an_epoch_keeps_what_it_logged_last(folder):
    source = """
        class Mine(Base):
            def build_datasets(self):
                return {"train": points(40, 1)}

            def after_update(self, model):
                self.log("place", self.progress.batch)
    """
    assert [row["logged"] for row in finished(folder, source, {"batches": 3}).metrics()] == [{"place": 1}]


def test_an_epoch_hook_sees_the_same_mode_and_gradients_after_a_cut(folder):
    source = """
        class Mine(Base):
            def on_epoch_start(self, model):
                self.offset = float(model.training) + float(model[0].weight.grad is None)

            def shift(self, model):
                return self.offset
    """
    assert finished(folder, source, {"step": {"epochs": 1}}).outcome()[0] == finished(folder, source).outcome()[0]


def test_the_evaluation_sees_the_progress_of_its_checkpoint(folder):
    source = """
        class Mine(Base):
            def metrics(self, model, batch):
                return {"loss": 0, "epoch": self.progress.epoch, "batch": self.progress.batch}

            def on_epoch_end(self, model, metrics):
                pass
    """
    rig = exact(folder, source, cut={"step": {"seconds": 1e-9}})
    assert rig.now.result.metrics["validation"] == {"loss": 0, "epoch": 3, "batch": 15}


def test_a_static_hook_is_called_and_a_helper_with_other_parameters_is_not(folder):
    source = """
        class Mine(Base):
            @staticmethod
            def reduce(collected):
                return {"count": len(collected["labels"])}

            def loss_weight(self, labels):
                return labels.numel() / len(labels)

            def loss(self, model, batch):
                return self.loss_weight(batch[1]) * super().loss(model, batch)
    """
    assert finished(folder, source, {"epochs": 1}).now.result.metrics["validation"]["count"] == 16


def test_a_number_from_the_end_of_training_does_not_join_an_extensions_epoch(folder):
    rig = finished(folder, "class Mine(Base):\n    def on_train_end(self, model): self.log('last', 1)", {"epochs": 1})
    rig.resume(epochs=2)
    assert [row.get("logged") for row in rig.finish()[2]] == [None, None]
