"""Buffers that training has added, removed, or given another shape or type, as an RNN's hidden state or a memory bank.

Their values are saved with the weights. But a newly built model cannot take those until its buffers have the same form.
"""

from typing import Any

import torch
from torch import nn

Form = tuple[Any, ...]
"""(shape, dtype, whether the state_dict holds it). Empty for a buffer that is None."""


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._layers = {name: part for name, part in model.named_modules() if not _keeps_its_form(part)}
        self._built = self._forms()

    def changes(self) -> dict[str, Form | None]:
        """By name. None stands for one that was removed."""
        now = self._forms()
        return {name: now.get(name) for name in self._built | now if self._built.get(name) != now.get(name)}

    def apply(self, changes: dict[str, Form | None], device: torch.device) -> None:
        now = self._forms()
        for name, form in changes.items():
            holder, _, leaf = name.rpartition(".")
            if (layer := self._layers.get(holder)) is None or now.get(name) == form:
                continue
            layer._non_persistent_buffers_set.discard(leaf)
            if form is None:
                del layer._buffers[leaf]
            elif not form:
                layer._buffers[leaf] = None
            else:
                shape, dtype, is_persistent = form
                layer._buffers[leaf] = torch.zeros(shape, dtype=dtype, device=device)
                if not is_persistent:
                    layer._non_persistent_buffers_set.add(leaf)

    def _forms(self) -> dict[str, Form]:
        return {
            f"{name}.{leaf}".removeprefix("."): (
                () if buffer is None else (buffer.shape, buffer.dtype, leaf not in layer._non_persistent_buffers_set)
            )
            for name, layer in self._layers.items()
            for leaf, buffer in layer._buffers.items()
            if buffer is None or buffer.layout == torch.strided
        }


def _keeps_its_form(layer: nn.Module) -> bool:
    """A lazy layer takes its form from the weights that it loads, and a scripted one has no plain table."""
    return isinstance(layer, torch.jit.ScriptModule) or any(map(nn.parameter.is_lazy, layer.buffers(recurse=False)))
