"""What a trial finds only while a process runs one: `import determined`, and MNIST from the data folder."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

import torch

from steptrain.training.adapters.determined import api, tensorboard
from steptrain.training.adapters.determined.api import PyTorchTrialContext
from steptrain.training.adapters.determined.reducers import MetricReducer
from steptrain.training.recipes.context import RecipeContext


class _Module(ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else api.unsupported(f"{self.__name__}.{name}")


@functools.cache
def _modules() -> dict[str, ModuleType]:
    top, pytorch = _Module("determined"), _Module("determined.pytorch")
    classes = (api.PyTorchTrial, api.PyTorchCallback, api.DataLoader, api.LRScheduler, api.Reducer)
    offered: dict[str, Any] = {kind.__name__: kind for kind in (*classes, MetricReducer, PyTorchTrialContext)}
    vars(pytorch).update(offered, TorchData=Any, __path__=[])
    vars(top).update(pytorch=pytorch, InvalidHP=api.InvalidHP, LOG_FORMAT=logging.BASIC_FORMAT, __path__=[])
    vars(top).update(TrialContext=PyTorchTrialContext)
    found: dict[str, ModuleType] = {module.__name__: module for module in (top, pytorch)}
    parent = top
    for name in ("tensorboard", "metric_writers", "pytorch"):
        child = _Module(f"{parent.__name__}.{name}")
        found[child.__name__] = vars(parent)[name] = child
        child.__path__, parent = [], child
    vars(parent).update(TorchWriter=tensorboard.TorchWriter)
    return found


@contextlib.contextmanager
def provided(context: RecipeContext) -> Iterator[None]:
    """A real Determined that the process has imported is put aside meanwhile."""

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "determined"}

    theirs = take_out()
    sys.modules.update(_modules())
    try:
        with _mnist_from_the_data_folder(context), tensorboard.writing_to(context):
            yield
    finally:
        take_out()
        sys.modules.update(theirs)


@contextlib.contextmanager
def explaining_missing_imports() -> Iterator[None]:
    """Python's own words would suggest that something is wrongly installed."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "determined":
            raise
        member = "" if isinstance(error, ModuleNotFoundError) else f".{str(error).split(chr(39))[1]}"
        raise api.unsupported(f"{error.name}{member}") from None


@contextlib.contextmanager
def _mnist_from_the_data_folder(context: RecipeContext) -> Iterator[None]:
    """Tutorials keep MNIST under a root such as /data/mnist. If it is not there, the data folder serves."""
    from torchvision import datasets

    names = {str(datasets.MNIST.resources): "mnist", str(datasets.FashionMNIST.resources): "fashion-mnist"}
    base: Any = datasets.MNIST
    own_check, own_load = base._check_exists, base._load_data

    def stand_in(dataset: Any) -> str | None:
        """Not for the likes of EMNIST, which inherit these methods and have other files."""
        return None if own_check(dataset) else names.get(str(dataset.resources))

    def load(dataset: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if (name := stand_in(dataset)) is None:
            return tuple(own_load(dataset))
        context.warn(f"{dataset.root} does not hold {name}, so it is taken from the data folder (STEPTRAIN_DATA_DIR).")
        samples = context.sources.builtin(name)[0 if dataset.train else 1]
        return samples.inputs.squeeze(1).clone(), samples.labels.clone()

    base._check_exists = lambda dataset: bool(stand_in(dataset)) or own_check(dataset)
    base._load_data = load
    try:
        yield
    finally:
        base._check_exists, base._load_data = own_check, own_load
