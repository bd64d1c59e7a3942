"""A step starts clean, whatever its process has done before."""

import logging

import pytest
import torch

from tests.support.project_rig import CUT, UNCUT, ProcessRig, ProjectRig


def test_nothing_of_an_earlier_run_survives_in_the_projects_modules(folder):
    source = """
        from helpers.tally import BUILDS
        class Mine(Base):
            def __init__(self):
                BUILDS.append(None)
            def metrics(self, model, batch):
                return {"loss": len(BUILDS)}
    """
    for _ in range(2):
        result, *_ = ProjectRig(folder, source, CUT, **{"helpers/tally": "BUILDS = []"}).finish()
        assert result.metrics["validation"] == {"loss": 1}


def test_an_import_in_a_batch_does_not_shift_what_the_batch_draws(folder):
    source = """
        class Mine(Base):
            def shift(self, model):
                from table import OFFSET
                return OFFSET + torch.rand(())
    """
    table = "import torch; OFFSET = torch.rand(())"
    assert ProjectRig(folder, source, CUT, table=table).hash() == ProjectRig(folder, source, UNCUT, table=table).hash()


def test_a_handler_that_is_added_at_import_is_not_doubled(folder):
    source = """
        import logging
        logging.getLogger("project").addHandler(logging.NullHandler())
        Mine = Base
    """
    ProjectRig(folder, source, CUT).finish()
    assert len(logging.getLogger("project").handlers) == 1


def test_torchs_settings_do_not_reach_the_next_work(folder):
    ProjectRig(folder, "torch.set_default_dtype(torch.float64)\nMine = Base").finish()
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.slow
def test_code_that_cannot_be_imported_twice_gets_new_processes_and_no_failure(process_store, warm):
    source = """
        if hasattr(torch, "registered"):
            raise KeyError("that name is registered already")
        torch.registered, Mine = True, Base
    """
    for _ in range(2):
        rig = ProcessRig(process_store, source, {"step": {"batches": 8}})
        rig.executor = warm
        rig.finish()
    assert [name for name, _ in rig.calls] == ["TrainActivity", "TrainActivity", "EvaluateActivity"]
    assert "registered" not in rig.log()


@pytest.mark.slow
@pytest.mark.parametrize(("patch", "processes"), [("", 1), ("nn.Linear.reset_parameters = doubled", 2)])
def test_a_process_is_used_again_unless_the_code_has_patched_a_library(process_store, warm, tmp_path, patch, processes):
    source = f"""
        import logging, typing
        logging.getLogger("project").addHandler(logging.StreamHandler())
        original = nn.Linear.reset_parameters
        def doubled(layer):
            original(layer)
            layer.weight.data *= 2
        {patch}
        class Mine(Base):
            other: typing.Optional[Base] = None
            def build_model(self):
                with open({str(tmp_path / "built")!r}, "a") as file:
                    print(os.getpid(), nn.Linear(2, 2).weight.sum().item(), file=file)
                return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 2), nn.Flatten())
    """
    first, second = (ProcessRig(process_store, source, {"step": {"batches": 8}}) for _ in range(2))
    first.executor = second.executor = warm
    first.deliver("TrainActivity", first.plan().train_payload())  # which leaves its objects in the process
    second.finish()
    pids, weights = zip(*map(str.split, (tmp_path / "built").read_text().splitlines()), strict=True)
    assert (len(pids), len(set(pids)), len(set(weights))) == (2, processes, 1)
