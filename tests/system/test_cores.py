import pytest

from steptrain.system.machine import usable_cores


@pytest.mark.parametrize(("quota", "limited"), [("100000 100000", True), ("25000 100000", True), ("max 100000", False)])
def test_cores_follow_the_containers_quota(tmp_path, quota, limited):
    (tmp_path / "cpu.max").write_text(quota)
    assert usable_cores(tmp_path) == (1 if limited else usable_cores(tmp_path / "none"))
