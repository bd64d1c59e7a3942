"""The generators that users' code keeps for itself are seeded for each batch."""

import pytest

from tests.support.project_rig import CUT, UNCUT, ProjectRig

NOISY_DATA = """
    class Noisy:
        def __init__(self, draw):
            self.rows, self.draw = points(40, 1), draw
        def __len__(self):
            return 40
        def __getitem__(self, index):
            inputs, label = self.rows[index]
            return inputs + float(self.draw()), label
"""


@pytest.mark.parametrize(
    "draw",
    [
        "np.random.default_rng(1).random",
        "np.random.RandomState(1).rand",
        "np.random.RandomState(np.random.Philox(1)).rand",
        "random.Random().random",
        "functools.partial(torch.rand, (), generator=torch.Generator())",
        "lambda: np.random.default_rng().random()",
    ],
)
@pytest.mark.slow
def test_a_private_generator_is_seeded_for_each_batch(folder, draw):
    source = f"""{NOISY_DATA}
    class Mine(Base):
        def build_datasets(self):
            return {{"train": Noisy({draw})}}
    """
    expected = ProjectRig(folder, source, UNCUT).hash()
    assert ProjectRig(folder, source, CUT).hash() == expected
    assert ProjectRig(folder, source, {"step": {"batches": 7}, "data": {"loader_workers": 1}}).hash() == expected


def test_seeded_generators_differ_by_batch_and_twins_stay_twins(folder, tmp_path):
    source = f"""
        class Mine(Base):
            def __init__(self):
                self.image, self.mask, self.other = (np.random.default_rng(seed) for seed in (0, 0, 1))
            def shift(self, model):
                with open({str(tmp_path / "drawn")!r}, "a") as file:
                    print(self.image.random(), self.mask.random(), self.other.random(), file=file)
                return 0
    """
    rig = ProjectRig(folder, source, UNCUT)
    rig.finish()
    image, mask, other = zip(*map(str.split, (tmp_path / "drawn").read_text().splitlines()), strict=True)
    assert image == mask and len({*image, *other}) == 30
    # These values are part of the weights of every run that has such a generator.
    assert (image[0], other[14]) == ("0.5521108558801598", "0.9718352503071898")
    assert "These generators are seeded for each batch: self.image, self.mask, self.other." in rig.log()
