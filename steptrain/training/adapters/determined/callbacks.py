"""Calling a trial's callbacks, and their hooks around a checkpoint."""

import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from steptrain.training.adapters.determined.api import PyTorchCallback, PyTorchTrialContext, unsupported

_FOLDER_HOOKS = ("on_checkpoint_end", "on_checkpoint_write_end")
_OTHER_KEYS = ("optimizers_state_dict", "lr_schedulers_state_dict", "scaler_state_dict", "rng_state")


class _Checkpoint(dict[str, Any]):
    """What a hook is given. Of Determined's keys it has only some, and the others fail by name."""

    def __missing__(self, key: str) -> NoReturn:
        raise unsupported(f"The checkpoint's {key}, in this hook,") if key in _OTHER_KEYS else KeyError(key)


class Callbacks:
    def __init__(self, trial: Any, context: PyTorchTrialContext, warn: Callable[[str], None]) -> None:
        self._context, self._warn = context, warn
        self.by_name: dict[str, PyTorchCallback] = dict(getattr(trial, "build_callbacks", dict)())
        for callback in self.by_name.values():
            for name in dir(callback):
                if name.startswith("on_") and not hasattr(PyTorchCallback, name):
                    raise unsupported(f"PyTorchCallback.{name}")

    def call(self, hook: str, *arguments: object) -> None:
        for callback in self.by_name.values():
            method = getattr(callback, hook)
            method(*arguments[: len(inspect.signature(method).parameters)])  # older ones take no epoch

    def state_dict(self) -> dict[str, Any]:
        """Their states under `callbacks`, and under `added` what their hooks put into the checkpoint."""
        state = {"callbacks": {name: callback.state_dict() for name, callback in self.by_name.items()}}
        if not self._define("on_checkpoint_save_start", *_FOLDER_HOOKS):
            return state
        context = self._context
        checkpoint = self._readable(state)
        checkpoint["optimizers_state_dict"] = [each.state_dict() for each in context.optimizers]
        checkpoint["lr_schedulers_state_dict"] = [each.scheduler.state_dict() for each in context.lr_schedulers]
        added = self._offer("on_checkpoint_save_start", checkpoint)
        if self._define(*_FOLDER_HOOKS):
            self._show_folder(checkpoint)
        return state | {"added": added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._define("on_checkpoint_load_start"):
            self._offer("on_checkpoint_load_start", self._readable(state), state.get("added", {}))
        for name in self.by_name.keys() & state["callbacks"].keys():
            self.by_name[name].load_state_dict(state["callbacks"][name])

    def _define(self, *hooks: str) -> bool:
        methods = ((hook, getattr(each, hook)) for each in self.by_name.values() for hook in hooks)
        return any(getattr(method, "__func__", None) is not getattr(PyTorchCallback, hook) for hook, method in methods)

    def _readable(self, state: dict[str, Any]) -> _Checkpoint:
        """The keys of Determined's checkpoint that are known when loading too. The optimizers are loaded later."""
        models = [model.state_dict() for model in self._context.models]
        return _Checkpoint(models_state_dict=models, callbacks=dict(state["callbacks"]))

    def _offer(self, hook: str, checkpoint: dict[str, Any], added: dict[str, Any] | None = None) -> dict[str, Any]:
        """Call the hook, and return all but Determined's own keys."""
        before = {key: tree_leaves(value) for key, value in checkpoint.items()}
        checkpoint.update(added or {})
        self.call(hook, checkpoint)
        for key, leaves in before.items():
            if [*map(id, leaves)] != [*map(id, tree_leaves(checkpoint.get(key, [])))]:
                self._warn(f"{hook} changes the checkpoint's {key}, which is ignored. Only added keys are kept.")
        return {key: value for key, value in checkpoint.items() if key not in before}

    def _show_folder(self, checkpoint: dict[str, Any]) -> None:
        """A run's checkpoint is no folder, so the hooks get a temporary one with Determined's file."""
        with tempfile.TemporaryDirectory(prefix="steptrain-checkpoint-") as folder:
            torch.save(dict(checkpoint), file := Path(folder, "state_dict.pth"))
            for hook in _FOLDER_HOOKS:
                self.call(hook, folder)
            if any(path != file for path in Path(folder).iterdir()):
                self._warn(
                    "Files that a callback writes into the checkpoint's folder are not kept. "
                    "Add their contents to the checkpoint in on_checkpoint_save_start."
                )
