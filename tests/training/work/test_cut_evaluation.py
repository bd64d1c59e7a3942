"""A final evaluation gives the same scores however it is cut."""

import pytest

from tests.support.project_rig import finished, on_two_workers

# The time is up after each batch, and in this rig each activity restores.
EVERY_BATCH = {"epochs": 1, "batch_size": 4, "step": {"seconds": 1e-9}}
WHOLE = EVERY_BATCH | {"step": {"seconds": None}}
CARRYING = """
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            {made}
        def forward(self, inputs):
            outputs = super().forward(inputs) + (0 if self.hidden is None else self.hidden)
            self.hidden = {carried}
            return outputs

    class Mine(Base):
        def build_datasets(self):
            return {{"train": points(12, 1), "test": points(64, 2)}}
        def build_model(self):
            return Net()
"""
MEAN = "outputs.detach().mean(0)"


@pytest.mark.parametrize(
    ("made", "carried"),
    [
        ("self.hidden = None", MEAN),
        ("self.register_buffer('hidden', torch.zeros(2))", MEAN),
        ("self.hidden = None", f"{MEAN} if self.training else None"),
    ],
    ids=["attribute", "buffer", "dropped when scoring"],
)
def test_state_that_is_carried_between_test_batches_outlasts_the_process(folder, made, carried):
    source = CARRYING.format(made=made, carried=carried)
    whole, cut = finished(folder, source, WHOLE), finished(folder, source, EVERY_BATCH)
    assert [name for name, _ in cut.calls].count("EvaluateActivity") == 4
    assert cut.now.result == whole.now.result


@pytest.mark.slow
def test_each_worker_keeps_what_it_carries(process_store, warm):
    source, one_batch = CARRYING.format(made="self.hidden = None", carried=MEAN), {"batches": 1}
    cut = on_two_workers(process_store, None, source, EVERY_BATCH | one_batch)
    assert [name for name, _ in cut.calls].count("EvaluateActivity") == 2
    assert cut.now.result == on_two_workers(process_store, warm, source, WHOLE | one_batch).now.result
