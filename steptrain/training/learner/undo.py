"""Undoing a failed batch, so that a breakpoint checkpoint holds the last whole batch."""

import torch
from torch import nn


class Undo:
    """Buffers are copied before each batch. Parameters are too large for that, so they are only watched."""

    def __init__(self, model: nn.Module, *, opaque: bool) -> None:
        """`opaque` says that there is other state, which a batch may change unseen."""
        self._parameters = list(model.parameters())
        self._holders = [module for module in model.modules() if module._buffers]
        # State that a module keeps outside its parameters and buffers cannot be watched.
        self._opaque = opaque or any(
            type(part).get_extra_state is not nn.Module.get_extra_state for part in model.modules()
        )
        self._buffers: list[tuple[nn.Module, str, torch.Tensor | None]] = []
        self._versions = 0
        self._updating = False

    def mark(self) -> None:
        """Call at a batch boundary."""
        self._buffers = [
            (module, name, None if buffer is None else buffer.detach().clone())
            for module in self._holders
            for name, buffer in module._buffers.items()
            if not isinstance(buffer, nn.UninitializedBuffer)
        ]
        self._versions = self._version_sum()
        self._updating = False

    def mark_irreversible(self) -> None:
        """Call before parameters, optimizer or cursor change."""
        self._updating = True

    @property
    def is_irreversible(self) -> bool:
        return self._updating

    def restore(self) -> str | None:
        """Undo all since `mark`. Returns what was undone, as a sentence, or None if it cannot be done."""
        if self._updating or self._opaque or self._versions != self._version_sum():
            return None
        restored = False
        for module, name, saved in self._buffers:
            now = module._buffers[name]
            restored |= saved is not now and (saved is None or now is None or not torch.equal(saved, now))
            module._buffers[name] = saved
        if restored:
            return "The failed batch had changed buffers, and they were restored."
        return "The failed batch had changed nothing."

    def _version_sum(self) -> int:
        return sum(parameter._version for parameter in self._parameters)
