"""Nothing that a release made public is lost or changed.

To pin new names: python -m tests.compatibility.surface --add
"""

import subprocess
import sys
from pathlib import Path

from tests.compatibility.surface import pinned, schema, signature

ROOT = Path(__file__).parents[2]


def test_the_public_surface_has_not_shrunk(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPTRAIN_STORE", str(tmp_path))
    # In a process of its own, because an app lists its functions only once.
    listed = subprocess.check_output([sys.executable, "-m", "tests.compatibility.surface"], cwd=ROOT, text=True)
    lost = sorted(pinned() - set(listed.splitlines()))
    assert not lost, "lost or changed:\n" + "\n".join(lost)


def test_a_signature_may_gain_only_optional_parameters_at_its_end():
    def lost(function):
        return set(signature("f", lambda a, b=1: None)) - set(signature("f", function))

    assert lost(lambda a, b=1, c=2, *, d=3: None) == set()
    assert lost(lambda a, b=2: None) == {"f takes b = 1"}
    assert lost(lambda a, c=2, b=1: None) == {"f parameter 2 is b"}
    assert lost(lambda a, b=1, *, c: None) == {"f requires a"}


def test_a_request_may_gain_only_optional_keys_and_values():
    def lost(properties, **more):
        before = {"properties": {"a": {"enum": [1, 2], "description": "old"}}}
        return set(schema("s", before)) - set(schema("s", {"properties": properties, **more}))

    assert lost({"a": {"enum": [1, 2, 3], "description": "new"}, "b": {}}) == set()
    assert lost({"a": {"enum": [1]}}) == {"s.a value 2"}
    assert lost({"a": {"enum": [1, 2]}, "b": {}}, required=["b"]) == {"s requires nothing"}
