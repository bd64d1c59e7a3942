"""Gradients that one batch leaves for the next, which the loop would otherwise zero."""

from collections.abc import Iterable

import torch
from torch.optim import Optimizer

Carried = dict[int, torch.Tensor]
"""By the parameter's place in the optimizers. A checkpoint holds it."""


def parameters_of(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def take(optimizers: Iterable[Optimizer]) -> Carried:
    carried = {}
    for place, parameter in enumerate(parameters_of(optimizers)):
        if parameter.grad is not None:
            carried[place], parameter.grad = parameter.grad, None
    return carried


def put_back(carried: Carried, optimizers: Iterable[Optimizer]) -> None:
    parameters = parameters_of(optimizers)
    for place, gradient in carried.items():
        parameters[place].grad = gradient.to(parameters[place].device)
