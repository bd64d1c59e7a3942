"""Channels-last convolutions, for any model that gives the same results with them.

A CPU's convolution and pooling kernels are much faster in that layout. Only activations take it. Parameters stay as
the model made them, so checkpoints, optimizers and users' code see no difference.
"""

import contextlib
import copy
import platform
import re
from collections.abc import Iterator
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from steptrain.training import seeds

try:
    from torch._C import _are_functorch_transforms_active as _is_under_vmap
    from torch.utils import _pytree as trees

    _TORCH_HAS_INTERNALS = hasattr(nn.Module, "_compiled_call_impl") and hasattr(torch.Tensor, "_version")
except ImportError:
    _TORCH_HAS_INTERNALS = False

Choice = Literal["channels_last", "plain"]

# Relative to the norm. Rounding gives a millionth, or more where it tips a ReLU or a maximum the other way.
_TOLERANCE = 0.02
_SAMPLES_TRIED = 4
_RESHAPES: dict[Any, Any] = {torch.Tensor.view: torch.Tensor.reshape, torch.Tensor.view_as: torch.Tensor.reshape_as}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# What torch and other libraries say when they refuse the layout.
_ABOUT_LAYOUT = re.compile(r"view size is not compatible|contiguous|channels.last", re.IGNORECASE)


class WriteThroughViewError(RuntimeError):
    """The code wrote to the result of a `.view`, which under channels-last was a copy."""


class Layout:
    """The choice is made when a run first calls its model, and then kept in its checkpoints."""

    def __init__(
        self, model: nn.Module, device: torch.device, precision: str, earlier: Choice | None, *, built_in: bool
    ) -> None:
        """`built_in` means that no code of the user's takes part, so there is nothing to try out or to guard."""
        self.choice = earlier
        self._model, self._built_in, self._device = model, built_in, device
        self._holders = [part for part in model.modules() if part._buffers]
        convolutions = [part for part in model.modules() if isinstance(part, nn.Conv2d | nn.ConvTranspose2d)]
        pays = _has_onednn() if device.type == "cpu" else precision != "fp32"
        possible = _TORCH_HAS_INTERNALS and convolutions and not any(map(_is_compiled, model.modules()))
        if not possible or (earlier is None and not pays):
            self.choice = "plain"
        elif earlier is None and built_in:
            self.choice = "channels_last"
        hooked = [] if self.choice == "plain" else convolutions
        self._hooks = [convolution.register_forward_pre_hook(self._before_convolution) for convolution in hooked]
        if hooked and not built_in:
            self._hooks.append(model.register_forward_pre_hook(self._before_model, with_kwargs=True))
            self._hooks.append(model.register_forward_hook(self._after_model))

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of the model follows the same choice in every step."""
        return self

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Wrap every call of users' code that may see an activation in this."""
        if self._built_in or self.choice == "plain":
            yield
            return
        with _ViewsAsReshapes() as mode:
            yield
        mode.check()
        # A buffer may have been given an activation, and a checkpoint would bring it back contiguous.
        for buffers in (holder._buffers for holder in self._holders if self.choice == "channels_last"):
            buffers.update({name: _contiguous(buffer) for name, buffer in buffers.items()})

    def is_to_blame(self, error: Exception) -> bool:
        """True only for errors that would recur, so that a transient fault cannot change the weights."""
        about_hooks = bool(self._hooks) and __file__ in str(error)  # TorchScript cannot compile them
        about_layout = isinstance(error, WriteThroughViewError) or bool(_ABOUT_LAYOUT.search(str(error)))
        return about_hooks or (self.choice == "channels_last" and about_layout)

    def choose(self, inputs: torch.Tensor) -> None:
        """Make the choice now, for a model that will not be called as a whole."""
        self._before_model(self._model, (inputs,), {})

    def abandon(self) -> None:
        self.choice = "plain"
        while self._hooks:
            self._hooks.pop().remove()

    @contextlib.contextmanager
    def as_if(self, choice: Choice) -> Iterator[None]:
        before, self.choice = self.choice, choice
        try:
            yield
        finally:
            self.choice = before

    def _before_convolution(self, _module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.choice == "channels_last" and args and _is_images(args[0]):
            return (args[0].to(memory_format=torch.channels_last), *args[1:])
        return args

    def _after_model(self, _model: nn.Module, _args: object, output: Any) -> Any:
        if self.choice == "channels_last" and any(map(_is_images, trees.tree_leaves(output))):
            return trees.tree_map(_contiguous, output)
        return output

    def _before_model(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.choice is not None or model is not self._model:
            return
        agrees = False
        try:
            untouchable = torch.compiler.is_compiling() or _has_foreign_hooks(model)
            agrees = not untouchable and self._agrees(copy.deepcopy(model), args, kwargs)
        except (MemoryError, torch.OutOfMemoryError):  # which says nothing of the model
            raise
        except Exception:
            pass
        self.choice = "channels_last" if agrees else "plain"

    def _agrees(self, copied: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Compared in evaluation mode, since dropout follows the layout. Training mode only has to work."""
        with seeds.fixed(), torch.enable_grad(), torch.autocast(self._device.type, enabled=False):
            with self.as_if("plain"):
                expected = _results(copied.eval(), args, kwargs)
            with self.as_if("channels_last"), _ViewsAsReshapes() as mode:
                agrees = all(map(_are_close, expected, _results(copied, args, kwargs)))
                del expected
                _results(copied.train(), args, kwargs)
        mode.check()
        return agrees


class _ViewsAsReshapes(TorchFunctionMode):
    """Most hand-written networks flatten with `.view`, which channels-last does not allow."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_view = func in _RESHAPES and not kwargs and not isinstance(args[-1], torch.dtype)
        if not is_view or args[0].is_contiguous() or _is_under_vmap():
            return func(*args, **kwargs or {})
        reshaped = _RESHAPES[func](*args)
        if not (reshaped.is_inference() or args[0].is_inference() or reshaped.data_ptr() == args[0].data_ptr()):
            # A detached tensor shares the count of writes, and keeps no graph alive.
            self._copies += [(tensor.detach(), tensor._version) for tensor in (reshaped, args[0])]
        return reshaped

    def check(self) -> None:
        if any(tensor._version != version for tensor, version in self._copies):
            raise WriteThroughViewError("the code writes through a .view, of which channels-last has to make a copy")


def _results(copied: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[list[torch.Tensor]]:
    """The outputs and the gradients, for the first few samples."""
    leaves = [leaf for leaf in trees.tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.ndim]

    def first_few(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor[:_SAMPLES_TRIED] if tensor.shape[:1] == leaves[0].shape[:1] else tensor).detach().clone()

    args, kwargs = trees.tree_map_only(torch.Tensor, first_few, (args, kwargs))
    seeds.reseed(0, "build")
    returned = trees.tree_leaves(copied.forward(*args, **kwargs))
    outputs = torch.cat([leaf.flatten() for leaf in returned if torch.is_tensor(leaf) and leaf.is_floating_point()])
    trained = [parameter for parameter in copied.parameters() if parameter.requires_grad]
    seeds.reseed(1, "build")
    gradients = torch.autograd.grad(outputs, trained, torch.randn_like(outputs), materialize_grads=True)
    return [[outputs.detach()], [gradient.to_dense() for gradient in gradients]]


def _are_close(old: list[torch.Tensor], new: list[torch.Tensor]) -> bool:
    error = sum((after - before).norm().item() ** 2 for before, after in zip(old, new, strict=True))
    return bool(error <= _TOLERANCE**2 * sum(tensor.norm().item() ** 2 for tensor in old))


def _contiguous(value: Any) -> Any:
    return value.contiguous() if _is_images(value) else value


def _is_images(value: object) -> bool:
    """Under vmap, a tensor has more dimensions than it shows."""
    dense = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and not value.is_sparse
    return dense and getattr(value, "ndim", 0) == 4 and not _is_under_vmap()


def _has_foreign_hooks(model: nn.Module) -> bool:
    """A copy of the model would call them too, and they may collect what they see."""
    hooks = (hook for part in model.modules() for kind in _HOOKS for hook in getattr(part, kind).values())
    return any(not getattr(hook, "__module__", "").startswith("steptrain.") for hook in hooks)


def _has_onednn() -> bool:
    return platform.machine().lower() in {"x86_64", "amd64"} and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]


def _is_compiled(module: nn.Module) -> bool:
    """A compiler chooses layouts itself."""
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted or module._compiled_call_impl is not None or "_orig_mod" in module._modules
