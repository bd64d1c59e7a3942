"""Recipes that hide state in random places are exact or reported as broken, and never silently different."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.project_rig import UNCUT, ProjectRig

# How the state is made, and an expression that advances `it` and gives a number.
SAVABLE = {
    "[0]": "it.__setitem__(0, it[0] + 1) or it[0]",
    "{}": "it.setdefault(len(it), len(it))",
    "set()": "it.add(len(it)) or len(it)",
    "torch.zeros(2)": "it.data.add_(1).sum()",
    "np.zeros(2)": "np.add(it, 1, out=it).sum()",
    "Box(torch.zeros(()))": "setattr(it, 'item', it.item + 1) or it.item",
    "nn.BatchNorm1d(1)": "it(torch.arange(3.0).view(3, 1)).sum().item() + it.running_mean.item()",
    "np.random.default_rng(1)": "it.random()",
    "random.Random(1)": "it.random()",
    "torch.Generator()": "torch.rand((), generator=it)",
    "counter()": "it()",
}
UNSAVABLE = {"(n * n for n in range(99))": "next(it)", "itertools.count()": "next(it)", "iter(range(99))": "next(it)"}
# How a value is wrapped, and how it is taken out again.
REACHABLE = {
    "[{}]": "{}[0]",
    "(1, {})": "{}[1]",
    "dict(key={})": "{}['key']",
    "collections.deque([{}])": "{}[0]",
    "types.SimpleNamespace(item={})": "{}.item",
    "Box({})": "{}.item",
    "Slotted({})": "{}.item",
    "(lambda item: lambda: item)({})": "{}()",
    "functools.partial(lambda item: item, {})": "{}()",
}
OUT_OF_REACH = {"collections.UserList([{}])": "{}[0]", "types.MappingProxyType(dict(key={}))": "{}['key']"}
OWNERS = ["self", "model", "model[0]", "self.optimizer", "self.train_set", "Mine", "GLOBAL"]

SOURCE = """
class Box:
    def __init__(self, item):
        self.item = item
class Slotted:
    __slots__ = ("item",)
    def __init__(self, item):
        self.item = item
class Rows(TensorDataset):
    pass
def counter(count=0):
    def advance():
        nonlocal count
        count += 1
        return count
    return advance
GLOBAL = Box(None)

class Mine(Base):
    def build_datasets(self):
        self.train_set = Rows(*points(40, 1).tensors)
        return dict(train=self.train_set)
    def build_optimizer(self, model):
        self.optimizer = super().build_optimizer(model)
        if not {lazy}:
            {owner}.hidden = {made}
        return self.optimizer
    def shift(self, model):
        if not hasattr({owner}, "hidden"):
            {owner}.hidden = {made}
        it = {taken}
        return float({advance}) / 10
"""


@pytest.mark.slow
# Shrinking a failure would outlast the timeout, and hide it.
@settings(
    max_examples=80, deadline=None, derandomize=True, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
@given(
    state=st.sampled_from([*SAVABLE, *UNSAVABLE]),
    wrappers=st.lists(st.sampled_from([*REACHABLE, *OUT_OF_REACH]), max_size=3),
    owner=st.sampled_from(OWNERS),
    lazy=st.booleans(),
    step_batches=st.integers(3, 9),
)
def test_hidden_state_is_saved_or_reported(folder, state, wrappers, owner, lazy, step_batches):
    made, taken = state, f"{owner}.hidden"
    for wrapper in wrappers:
        made = wrapper.format(made)
    for wrapper in reversed(wrappers):
        taken = (REACHABLE | OUT_OF_REACH)[wrapper].format(taken)
    source = SOURCE.format(owner=owner, made=made, taken=taken, advance=(SAVABLE | UNSAVABLE)[state], lazy=lazy)
    cut = ProjectRig(folder, source, {"epochs": 2, "step": {"batches": step_batches}})
    is_exact = cut.hash() == ProjectRig(folder, source, UNCUT | {"epochs": 2}).hash()

    assert cut.exactness().status == ("verified" if is_exact else "broken")
    makes_functions = lazy and ("lambda" in made or "counter" in made)
    if state in SAVABLE and OUT_OF_REACH.keys().isdisjoint(wrappers) and not makes_functions:
        assert is_exact
