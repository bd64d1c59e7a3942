"""Switches one of steptrain's tricks off in every process: WITHOUT names a module of steptrain.training.speed."""

import importlib.machinery
import os

SWITCHES = {
    "fusing": "def fuse(optimizer): pass",
    "gloo_threads": "def lower_priority(): pass",
    "layout": "_TORCH_HAS_INTERNALS = False",
    "shortcuts": "train, zero_grad, step = lambda m: m.train(), lambda o: o.zero_grad(), lambda o: False",
    "spinning": "def govern(threads): pass",
    "uncompiled": "def optimizer_class(kind): return kind",
}
trick, load = os.environ["WITHOUT"], importlib.machinery.SourceFileLoader.exec_module


def exec_module(loader, module):
    load(loader, module)
    if module.__name__ == f"steptrain.training.speed.{trick}":
        exec(SWITCHES[trick], vars(module))


importlib.machinery.SourceFileLoader.exec_module = exec_module
