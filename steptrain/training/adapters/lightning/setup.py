"""Building a module, its data module and its callbacks, and finding what in them the spec has to follow."""

import inspect
import re
from pathlib import Path
from typing import Any

from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.spec.monitor import MonitorSpec
from steptrain.training.adapters.lightning.package import defines, package_of, unsupported
from steptrain.training.adapters.lightning.trainer import Trainer
from steptrain.training.recipes import project
from steptrain.training.recipes.recipe import Recipe

# Lightning 2 refuses the first three too.
_UNSUPPORTED_HOOKS = (
    *("training_epoch_end", "validation_epoch_end", "test_epoch_end"),
    *("configure_sharded_model", "on_validation_model_train", "on_test_model_train", "on_validation_model_zero_grad"),
)
# A run does their work anyway.
_NEEDLESS_CALLBACKS = ("ProgressBar", "ModelSummary", "LearningRateMonitor")
# Names that no validation logs. A run has its own train_loss.
_OF_TRAINING = re.compile(r"step|global_step|epoch|(?!train_loss$)train(?:ing)?[_./].*")


def build_trainer(recipe: Recipe) -> Trainer:
    context, settings = recipe._recipe_context, recipe._recipe_context.spec.recipe
    assert settings is not None
    kind = project.resolve(context, "recipe.name")
    package = package_of(kind)
    data_kind = project.resolve(context, "recipe.datamodule.name") if settings.datamodule else None
    named = {name for each in filter(None, (kind, data_kind)) for name in inspect.signature(each).parameters}
    for name in sorted(recipe.files.keys() - named):
        problem = f"no constructor of the module or its data module has an argument named {name}"
        raise InputError(f"files.{name}: {problem}", field=f"files.{name}")
    module, datamodule = _construct(kind, recipe.args, recipe.files, "recipe.args"), None
    if settings.datamodule is not None:
        arguments = settings.datamodule.model_dump()["args"]
        datamodule = _construct(data_kind, arguments, recipe.files, "recipe.datamodule.args")
        if not isinstance(datamodule, package.LightningDataModule):
            wanted = f"a LightningDataModule of {package.__name__}, as the module is"
            raise InputError(f"recipe.datamodule: {settings.datamodule.name} must be {wanted}")
    for name in _UNSUPPORTED_HOOKS:
        if defines(module, name):
            raise unsupported(f"LightningModule.{name}")
    if not defines(module, "training_step") or not defines(module, "configure_optimizers"):
        raise InputError(f"recipe.name: {kind.__name__} needs training_step and configure_optimizers")
    if context.spec.clip_norm is not None and defines(module, "configure_gradient_clipping"):
        raise InputError("clip_norm: the module has its own configure_gradient_clipping. Clip there", field="clip_norm")
    module.trainer = trainer = Trainer(recipe, package, module, datamodule)
    if datamodule is not None:
        datamodule.trainer = trainer
    return trainer


def _construct(kind: Any, arguments: dict[str, Any], files: dict[str, Path], field: str) -> Any:
    """An upload goes to the argument of its name: as text, unless only a Path is asked for."""
    for name, parameter in inspect.signature(kind).parameters.items():
        if name in files:
            if name in arguments:
                raise InputError(f"{field}: {name} is given by files too. Keep one of the two", field=field)
            wanted = set(re.findall(r"\w+", f"{parameter.annotation} {type(parameter.default).__name__}"))
            is_path = "str" not in wanted and any(word.endswith("Path") for word in wanted)
            arguments = arguments | {name: files[name] if is_path else str(files[name])}
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise InputError(f"{field}: {kind.__name__}{inspect.signature(kind)}: {error}", field=field) from None
    built = kind(**arguments)
    getattr(built, "hparams", None)  # which is made when it is first read, and would then look like a change
    return built


def take_callbacks(trainer: Trainer, spec: Spec) -> tuple[Spec, list[str]]:
    """Give the trainer the callbacks that are to run. Returns the spec with what the others ask for, and warnings."""
    given, stock = trainer.lightning_module.configure_callbacks() or [], trainer.package.callbacks
    callbacks = list(given) if isinstance(given, list | tuple) else [given]
    savers = [each for each in callbacks if isinstance(each, stock.ModelCheckpoint)]
    stoppers = [each for each in callbacks if isinstance(each, stock.EarlyStopping)]
    needless = tuple(getattr(stock, name) for name in _NEEDLESS_CALLBACKS)
    trainer.callbacks = [each for each in callbacks if not isinstance(each, (stock.ModelCheckpoint, *needless))]
    for saver in savers:
        if type(saver) is not stock.ModelCheckpoint:
            raise unsupported(f"{type(saver).__name__}, a subclass of ModelCheckpoint,")
    for callback in trainer.callbacks:
        if isinstance(callback, stock.ModelPruning):
            raise unsupported(f"{type(callback).__name__}, whose checkpoints no longer load into the module,")
        callback.log, callback.log_dict = trainer.lightning_module.log, trainer.lightning_module.log_dict
    warnings = [
        f"{type(each).__name__}.{hook} is never called."
        for each in (trainer.lightning_module, trainer.datamodule, *trainer.callbacks)
        for hook in ("on_exception", "teardown")
        if defines(each, hook)
    ]
    # EarlyStopping runs as it is, and may watch what is logged in training. A run's monitor cannot.
    ranking = [each for each in savers if each.monitor and not _OF_TRAINING.fullmatch(each.monitor)]
    watching = ranking + [each for each in stoppers if each.monitor.startswith("val")]
    if watching and spec.monitor is None:
        # The whole name, since a module that logs val_loss may log loss too.
        monitor = MonitorSpec(mode=watching[0].mode).model_copy(update={"metric": watching[0].monitor})
        spec = spec.model_copy(update={"monitor": monitor})
    for saver in [each for each in savers if each.monitor][:1]:
        if spec.monitor and spec.reported_name(spec.monitor.metric, [saver.monitor]) is None:
            warnings.append(
                f"ModelCheckpoint's {saver.monitor} is not followed: the spec monitors {spec.monitor.metric}."
            )
        elif saver not in ranking:
            warnings.append(
                f"ModelCheckpoint's {saver.monitor} is not followed: a run monitors a validation metric, or train_loss."
            )
    if len(savers) > 1:
        warnings.append("Only the first ModelCheckpoint counts, since a run has one monitored metric.")
    for saver in savers[:1]:
        kept = {"keep_best": saver.save_top_k} if saver.monitor and saver.save_top_k > spec.checkpoint.keep_best else {}
        period = {"every_batches": saver._every_n_train_steps} if saver._every_n_train_steps else {}
        if saver._train_time_interval or saver.every_n_epochs > 1:
            warnings.append("ModelCheckpoint's period is not followed. Set checkpoint.every_seconds or step.epochs.")
        if saver.save_top_k == -1:
            warnings.append("ModelCheckpoint's save_top_k=-1 is not followed. Set checkpoint.keep_last.")
        spec = spec.model_copy(update={"checkpoint": spec.checkpoint.model_copy(update=kept | period)})
    return spec, warnings
