"""Members that Recipe gained after the first release, and that give way to a recipe's own of the same name."""

import dis
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

Member = TypeVar("Member")

# Weak, since a process that still holds a class of the user's cannot be used for the next step.
_assigned_by_class = WeakKeyDictionary[type, set[str]]()


def later(member: Member) -> Member:
    """Mark a method or property. It is absent from a recipe that assigns the name, and yields to a mixin's."""
    return cast("Member", _Later(member))


class _Later:
    def __init__(self, member: Any) -> None:
        self._member = member

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: object, kind: type) -> Any:
        if instance is None:
            return self._member
        if any(self._name in vars(base) for base in kind.__mro__[kind.__mro__.index(self._owner) + 1 :]):
            return getattr(super(self._owner, instance), self._name)
        if self._name in _assigned(kind):  # so that `if not hasattr(self, "log")` goes on working
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        return self._member.__get__(instance, kind)


def is_used_by_other_methods(kind: type, name: str) -> bool:
    """True if one of them has `self.name`."""
    pairs = (pair for code in _methods(kind) if code.co_name != name for pair in pairwise(dis.get_instructions(code)))
    return any(_loads_self(first) and second.argval == name and "LOAD" in second.opname for first, second in pairs)


def _loads_self(instruction: dis.Instruction) -> bool:
    # From Python 3.13, one instruction may load two names.
    loaded = instruction.argval
    return bool((loaded[-1:] if isinstance(loaded, tuple) else (loaded,)) == ("self",))


def _assigned(kind: type) -> set[str]:
    if kind not in _assigned_by_class:
        pairs = (pair for code in _methods(kind) for pair in pairwise(dis.get_instructions(code)))
        stores = (second for first, second in pairs if _loads_self(first) and second.opname == "STORE_ATTR")
        _assigned_by_class[kind] = {store.argval for store in stores}
    return _assigned_by_class[kind]


def _methods(kind: type) -> Iterator[CodeType]:
    return (inspect.unwrap(each).__code__ for _, each in inspect.getmembers_static(kind, inspect.isfunction))
