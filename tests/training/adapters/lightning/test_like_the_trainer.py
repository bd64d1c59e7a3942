"""A LightningModule ends with the weights and metrics that Trainer.fit gives it, and resumes exactly."""

import pytest

from steptrain.control import verbs
from steptrain.errors import ConflictError
from steptrain.training.loop import Loop
from tests.support.lightning_rig import assert_like_lightning, by_lightning, lightning_rig
from tests.support.project_rig import CUT, UNCUT
from tests.support.rig import Killed

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("frozen_heap"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]

CLASSIFIER = """
class Mine(Plain):
    def __init__(self):
        super().__init__()
        self.train_acc = torchmetrics.Accuracy("multiclass", num_classes=2)
        kinds = {"f1": torchmetrics.F1Score, "recall": torchmetrics.Recall, "auc": torchmetrics.AUROC}
        options = {"num_classes": 2, "average": "macro"}
        metrics = {name: kind("multiclass", **options) for name, kind in kinds.items()}
        self.scores = torchmetrics.MetricCollection(metrics, prefix="val_")
        self.test_scores, self.outputs = self.scores.clone("test_"), []
    def training_step(self, batch, batch_idx):
        scores = self(batch[0])
        loss = F.cross_entropy(scores, batch[1]) * (1 + self.current_epoch + self.global_step / 10 + batch_idx / 7)
        self.train_acc(scores, batch[1])
        self.log("train_acc", self.train_acc, on_epoch=True)
        self.log("highest", float(batch_idx % 3), on_step=False, on_epoch=True, reduce_fx="max")
        self.log("plain", loss)
        return {"loss": loss}
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch)
        self.scores.update(scores := self(batch[0]), batch[1])
        self.log_dict(self.scores)
        self.log("seen", float(len(scores)), reduce_fx=torch.sum)
        self.outputs.append(scores)
    def on_validation_epoch_end(self):
        self.log("median", torch.cat(self.outputs).median())
        self.outputs.clear()
    def test_step(self, batch, batch_idx):
        self.test_scores.update(self(batch[0]), batch[1])
    def on_test_epoch_end(self):
        self.log_dict(self.test_scores.compute())
"""
ONE_CYCLE = """
class Mine(Plain):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("rate", self.lr_schedulers().get_last_lr()[0] * outputs["loss"])
"""
GAN = """
class Mine(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = network(4, 8, 4), network(4, 6, 1)
    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(batch[0].flip(1) + NOISE * torch.randn_like(batch[0]))
        self.toggle_optimizer(for_generator)
        self.manual_backward(fooled := F.softplus(-self.critic(fake)).mean())
        if batch_idx % 2:  # so the generator's gradients add up, also across a cut
            self.clip_gradients(for_generator, 0.1, "norm")
            for_generator.step()
            for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)
        with for_critic.toggle_model():
            for_critic.zero_grad()
            told = (F.softplus(self.critic(fake.detach())) + F.softplus(-self.critic(batch[0]))).mean()
            self.manual_backward(told)
            for_critic.step()
        self.log_dict({"fooled": fooled, "told": told, "steps": float(self.global_step)})
    def on_train_epoch_end(self):
        self.lr_schedulers().step()
    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(each.parameters(), 0.01) for each in (self.generator, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[1], 1, 0.5)]
"""
CALLBACK = """
class Averaging(L.Callback):
    def __init__(self):
        self.count, self.sums = 0, None
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.net[0].weight.grad *= 1 + trainer.global_step % 3
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.count += 1
        self.sums = [each.detach() + old for each, old in zip(module.parameters(), self.sums or itertools.repeat(0))]
    def on_train_epoch_end(self, trainer, module):
        self.log("count", self.count + trainer.callback_metrics["val_loss"])
    def on_train_end(self, trainer, module):
        for parameter, total in zip(module.parameters(), self.sums):
            parameter.data.copy_(total / self.count)
    def state_dict(self):
        return {"count": self.count, "sums": self.sums}
    def load_state_dict(self, state):
        self.count, self.sums = state["count"], state["sums"]

class Mine(Plain):
    def configure_callbacks(self):
        return Averaging()
"""
PLATEAU_AND_LOADERS = """
class Data(Data):
    def val_dataloader(self):
        return [DataLoader(self.validation, 8), DataLoader(self.train, 16)]

class Mine(Plain):
    def __init__(self):
        super().__init__()
        self.frozen = nn.BatchNorm1d(4).eval()
    def forward(self, inputs):
        return self.net(self.frozen(inputs))
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        super().validation_step(batch)
    def on_train_epoch_start(self):
        self.frozen.train(self.current_epoch == 2)
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 if self.trainer.training else 1 + dataloader_idx), batch[1]
    def configure_optimizers(self):
        optimizer, kinds = super().configure_optimizers(), torch.optim.lr_scheduler
        plateau = {"scheduler": kinds.ReduceLROnPlateau(optimizer, "max", patience=0)}
        plateau["monitor"] = "val_loss/dataloader_idx_1"
        return [optimizer], [plateau, {"scheduler": kinds.ExponentialLR(optimizer, 2), "frequency": 2}]
"""
OWN_STEP = """
class Mine(Plain):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure=closure)
        optimizer.param_groups[0]["lr"] = self.hparams.lr * min(1, (self.global_step + 1) / 8)
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx % 3 == 0:
            optimizer.zero_grad()
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else super().training_step(batch, batch_idx)
"""
FINE_TUNING = """
class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])
    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)

class Mine(Plain):
    def configure_callbacks(self):
        return Thaw()
    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.05)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])]
    def on_train_epoch_end(self):
        self.log("slope", torch.autograd.grad(self.net[-1].bias.square().sum(), self.net[-1].bias)[0][0])
"""
AVERAGED = """
class Mine(Plain):
    def configure_callbacks(self):
        return callbacks.EMAWeightAveraging(decay=0.8)
"""
# What a hook leaves behind holds until another changes it, and a logged value is what it was at the time.
LEFT_BEHIND = """
class Data(Data):
    def setup(self, stage):
        super().setup(stage)
        self.scale = 1 if stage == "fit" else 3
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * self.scale, batch[1]

class Mine(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.norm = False, nn.BatchNorm1d(4)
        self.seen = torchmetrics.SumMetric()
    def forward(self, inputs):
        return self.net(self.norm(inputs))
    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 2:  # the later batches' gradients are dropped by the validation
            self.optimizers().step()
            self.optimizers().zero_grad()
    def on_validation_start(self):
        self.norm.train()
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch)
        self.seen.update(len(batch[0]))
        self.log_dict({"seen": self.seen, "twice": 1.0})
    def on_validation_epoch_end(self):
        self.seen.reset()
        self.log("twice", 5.0)
    def on_validation_end(self):
        self.logger.log_metrics({"late": 2.0}, self.global_step)
    def test_step(self, batch, batch_idx):
        self.log("test_mean", batch[0].mean())
"""
# Gradients are zeroed only after the step. Validation has the modes that its first hooks choose.
ADVERSARIAL = """
class Mine(Plain):
    def training_step(self, batch, batch_idx):
        inputs = batch[0].clone().requires_grad_()
        F.cross_entropy(self(inputs), batch[1]).backward()
        return None if batch_idx == 1 else F.cross_entropy(self(batch[0] + inputs.grad.sign() / 9), batch[1])
    def on_after_backward(self):
        self.net[0].bias.grad *= 2
    def configure_gradient_clipping(self, optimizer, **given):
        self.clip_gradients(optimizer, given["gradient_clip_val"] or 0.1, "norm")
    def on_validation_model_eval(self):
        self.net[2].eval()
        torch.set_grad_enabled(True)
    def validation_step(self, batch, **_):
        self.log("modes", self.net[1].training + 2.0 * torch.is_grad_enabled() + 4 * (self.net[0].bias.grad is None))
"""
MODULES = {
    "adversarial": ADVERSARIAL,
    "classifier": CLASSIFIER,
    "one cycle": ONE_CYCLE,
    "gan": GAN,
    "callback": CALLBACK,
    "plateau and loaders": PLATEAU_AND_LOADERS,
    "own step": OWN_STEP,
    "fine-tuning": FINE_TUNING,
    "averaged": AVERAGED,
    "left behind": LEFT_BEHIND,
}


@pytest.mark.parametrize("name", MODULES)
def test_weights_and_metrics_are_the_trainers(folder, name):
    assert_like_lightning(lightning_rig(folder, MODULES[name], CUT), MODULES[name])


@pytest.mark.parametrize("name", MODULES)
def test_with_shuffling_and_dropout_a_cut_or_a_kill_changes_nothing(folder, name, monkeypatch):
    step = {"step": {"seconds": 1e-9} if name == "classifier" else {"batches": 3}}  # the first cuts all scoring too
    whole, cut = (lightning_rig(folder, MODULES[name], how, noise=0.3) for how in (UNCUT, step))
    expected, advance, unharmed = whole.finish()[::2], Loop.advance, {8, 12}

    def advance_or_die(loop, *arguments):
        advance(loop, *arguments)
        if loop.cursor.batch in unharmed:
            unharmed.remove(loop.cursor.batch)
            raise Killed

    monkeypatch.setattr(Loop, "advance", advance_or_die)
    assert (cut.finish()[::2], unharmed) == (expected, set())
    warned = ["on_save_checkpoint puts other weights into the state_dict"] if name == "averaged" else []
    assert (cut.exactness().status, [each.partition(".")[0] for each in cut.warnings()]) == ("verified", warned)


def test_an_overridden_train_changes_no_mode_since_the_trainer_never_calls_it(folder):
    module = """
    class Mine(Plain):
        def __init__(self):
            super().__init__()
            self.net.append(nn.BatchNorm1d(2))
        def train(self, mode=True):
            super().train(mode)
            self.net[-1].eval()
            return self
    """
    assert_like_lightning(lightning_rig(folder, module, CUT), module)


def test_micro_batches_accumulate_and_clip_as_the_trainer_does(folder):
    module = "class Data(Data):\n    def train_dataloader(self): return DataLoader(points(48, 1), 8)\n" + ONE_CYCLE
    module = module[: module.index("    def on_train_batch_end")].replace('"step"', '"step", "frequency": 2')
    module += """
    def on_before_zero_grad(self, optimizer):
        self.log("zeroed", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
    def on_after_backward(self):
        self.net[0].weight.grad /= 2
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("share", outputs["loss"], on_step=False, on_epoch=True)
    """
    rig = lightning_rig(folder, module, CUT | {"batch_size": 16, "micro_batch_size": 8, "clip_norm": 0.1})
    assert_like_lightning(rig, module, accumulate_grad_batches=2, gradient_clip_val=0.1)


def test_any_optimizer_gets_the_closure_and_any_hook_may_change_a_mode(folder):
    module = """
    class Polyak(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure=None):
            self.param_groups[0]["lr"] = float(closure()) / 9 if closure else 0
            super().step()
    class Mine(Plain):
        def __init__(self):
            super().__init__()
            self.net.append(nn.BatchNorm1d(2))
        def on_before_optimizer_step(self, optimizer):
            self.net[-1].train(self.global_step < 6)
        def configure_optimizers(self):
            optimizer = Polyak(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]
    """
    assert_like_lightning(lightning_rig(folder, module, CUT | {"clip_norm": 0.5}), module, gradient_clip_val=0.5)


def test_only_the_steps_run_in_low_precision_and_they_see_each_update(folder):
    module = """
    class Mine(Plain):
        automatic_optimization = False
        def training_step(self, batch, batch_idx):
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(super().training_step(batch, batch_idx))
                self.optimizers().step()
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] @ torch.eye(4).flip(0) / 3, batch[1]
        def on_validation_epoch_end(self):
            self.log("bytes", float(self(torch.ones(4)).itemsize))
    """
    assert_like_lightning(lightning_rig(folder, module, UNCUT | {"precision": "bf16"}), module, precision="bf16-mixed")


def test_clipping_a_last_single_sample_and_a_plateau_within_the_epoch(folder):
    module = """
    class Data(Data):
        def train_dataloader(self):
            return DataLoader(points(25, 1), 8)
    class Mine(Plain):
        def __init__(self):
            super().__init__()
            self.untrained = nn.BatchNorm1d(2)
        def forward(self, inputs):
            return self.net(self.untrained(inputs.view(-1, 2, 2)).flatten(1))
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.net.parameters(), 0.5)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "val_loss", "interval": "step", "frequency": 4}]
    """
    assert_like_lightning(lightning_rig(folder, module, CUT | {"clip_norm": 0.1}), module, gradient_clip_val=0.1)


def test_a_metric_of_several_loaders_and_a_stream_whose_batches_are_changed(folder):
    module = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (points(9, 1)[index] for index in range(9))
    class Data(Data):
        def val_dataloader(self):
            return [DataLoader(self.validation, 8), DataLoader(Stream(), 8)]
    class Mine(Plain):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.mean.update(batch[0].add_(1))
            self.log("mean", self.mean)
            self.log(f"mean_{dataloader_idx}", self.mean, add_dataloader_idx=False)
    """
    assert_like_lightning(lightning_rig(folder, module, UNCUT), module)


def test_early_stopping_and_the_checkpoint_callback_follow_their_monitor(folder):
    module = """
    class Mine(Plain):
        def on_validation_epoch_end(self):
            self.log("val/score", [1.0, 5.0, 3.0, 4.0, 2.0, 4.0, 4.0, 4.0, 9.0][self.current_epoch])
        def configure_callbacks(self):
            watched = {"monitor": "val/score", "mode": "max"}
            return [callbacks.EarlyStopping(**watched, patience=3), callbacks.ModelCheckpoint(**watched, save_top_k=3)]
    """
    rig = lightning_rig(folder, module, CUT | {"epochs": 6, "checkpoint": {"keep_last": 1}})
    result = rig.finish()[0]
    assert (result.stopped_early, result.total_epochs, result.best.epoch, result.best.value) == (True, 5, 2, 5.0)
    assert sorted(each.batch for each in rig.checkpoints()) == [10, 15, 20, 25]
    with pytest.raises(ConflictError, match="own code stopped it"):
        rig.resume(epochs=6)
    rig.resume(epochs=9)  # with its best score, and all of its patience
    assert rig.finish()[0].total_epochs == 8


def test_a_run_that_was_stopped_in_its_last_epoch_is_extended_too(folder):
    module = """
    class Mine(Plain):
        def on_train_epoch_end(self):
            self.trainer.should_stop |= self.current_epoch == 0
    """
    rig = lightning_rig(folder, module, UNCUT | {"epochs": 1})
    rig.finish()
    rig.resume(epochs=3)
    assert_like_lightning(rig, "class Mine(Plain): pass")


def test_early_stopping_counts_the_validations_within_an_epoch(folder):
    module = """
    class Mine(Plain):
        def configure_callbacks(self):
            return callbacks.EarlyStopping("val_loss", min_delta=9, patience=1)
    """
    rig = lightning_rig(folder, module, UNCUT | {"monitor": {"every_batches": 2}})
    rig.finish()
    assert rig.view().progress.batches_done == by_lightning(module, val_check_interval=2)[0].global_step == 4


@pytest.mark.parametrize(("monitor", "epoch", "warned"), [("val_loss", 3, 0), ("train/loss", 1, 1), ("step", 1, 1)])
def test_the_checkpoint_callback_follows_its_very_name_or_says_that_it_cannot(folder, monitor, epoch, warned):
    module = f"""
    class Mine(Plain):
        def on_validation_epoch_end(self):
            self.log("loss", float(self.current_epoch))
        def configure_callbacks(self):
            return callbacks.ModelCheckpoint(monitor="{monitor}")
    """
    rig = lightning_rig(folder, module, UNCUT)
    assert rig.finish()[0].best.epoch == epoch
    assert sum(f"{monitor} is not followed" in each for each in rig.warnings()) == warned


def test_two_workers_train_and_score_as_one_does(process_store, warm):
    rig = lightning_rig(process_store, CLASSIFIER, {"resources": {"workers": 2}, "step": {"batches": 7}}, executor=warm)
    rig.deliver("TrainActivity", rig.plan().train_payload())
    verbs.pause(rig.settings, rig.record, "pause")
    rig.resume()
    assert_like_lightning(rig, CLASSIFIER)
    assert rig.exactness().status == "verified"
