import ctypes
import threading

from steptrain.training.speed import spinning
from steptrain.training.speed.spinning import Governor
from tests.support.desk import until


def test_spinning_stops_while_others_need_the_cores_and_then_comes_back():
    teams = []
    governor = Governor({0, 1, 2, 3}, lambda size: teams.append((size, threading.current_thread())))
    governor.threads = 3
    governor.adjust(others_cores=1.1)
    assert governor._release is None

    governor.adjust(others_cores=2)
    governor.adjust(others_cores=2)
    ((size, keeper),) = until(lambda: teams)
    assert size == 5
    assert keeper.is_alive()

    governor.adjust(others_cores=0)
    until(lambda: not keeper.is_alive())


def test_spinning_stops_while_a_checkpoint_is_written_unless_a_core_is_spare(monkeypatch):
    governor = Governor({0, 1, 2}, lambda size: None)
    monkeypatch.setattr(spinning, "_governor", lambda: governor)
    for governor.threads, stops in ((2, False), (3, True)):
        with spinning.taking_a_core():
            governor.adjust(others_cores=0)
            assert (governor._release is not None) == stops
        assert governor._release is None


def test_without_gnu_openmp_nothing_is_governed(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda _name: object())
    assert spinning._governor.__wrapped__() is None
