"""Samplers, data.shuffle, data.balance and streams: the order is the one asked for, and survives any cut."""

import json
from collections import Counter

import pytest

from tests.support.project_rig import CUT, UNCUT, exact, failure, finished, on_two_workers

# A sample's first value is its index. One in five is of class 1.
NUMBERED = """
    from torch.utils import data

    def sample(index):
        return torch.tensor([index, 1.0, index % 3, 0]), int(index % 5 == 0)

    class Seen(Base):
        def build_datasets(self):
            return {"train": [sample(index) for index in range(40)], "validation": points(16, 2)}

        def loss(self, model, batch):
            if model.training:
                print("batch", batch[0][:, 0].long().tolist())
            return super().loss(model, (batch[0] / 40, batch[1]))
"""


def flat(batches):
    return [index for batch in batches for index in batch]


@pytest.fixture
def order_of(folder, capsys):
    def order_of(source, changes=None):
        """The batches of an uncut run, once a cut one has been found to agree with it."""
        exact(folder, NUMBERED + source, changes)
        capsys.readouterr()
        finished(folder, NUMBERED + source, UNCUT | (changes or {}))
        return [json.loads(line[6:]) for line in capsys.readouterr().out.splitlines()]

    return order_of


def test_without_shuffling_every_epoch_is_in_order(order_of):
    assert flat(order_of("    Mine = Seen", {"data": {"shuffle": False}})) == [*range(40)] * 3


def test_balance_draws_the_classes_equally_often_and_differently_each_epoch(order_of):
    drawn = flat(order_of("    Mine = Seen", {"data": {"balance": True}}))
    assert Counter(index % 5 == 0 for index in drawn[:40]) == {True: 20, False: 20}
    assert (len(drawn), sorted(drawn[:40]) != sorted(drawn[40:80])) == (120, True)


WEIGHTED = """
    class Mine(Seen):
        def build_sampler(self, dataset):
            weights = [float(index < 10) for index in range(len(dataset))]
            return data.WeightedRandomSampler(weights, 20, generator=torch.Generator().manual_seed(1))
"""
BUCKETS = """
    class Buckets:
        def __init__(self):
            self.passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(random.sample([[*range(size)] for size in range(1, 6 + self.passes)], 5 + self.passes))

    class Mine(Seen):
        def build_sampler(self, dataset):
            return Buckets()
"""


def test_a_sampler_chooses_the_samples_and_the_epochs_length(order_of):
    batches = order_of(WEIGHTED)
    assert ([*map(len, batches)], max(flat(batches)) < 10, batches[:3] != batches[3:6]) == ([8, 8, 4] * 3, True, True)


def test_a_batch_sampler_chooses_the_batches_even_if_it_changes_as_it_goes(order_of):
    sizes = [*map(len, order_of(BUCKETS))]
    assert [sorted(epoch) for epoch in (sizes[:6], sizes[6:13], sizes[13:])] == [[*range(1, n)] for n in (7, 8, 9)]


def test_a_sampler_is_given_only_what_is_not_held_out(order_of):
    source = """
    class Mine(Seen):
        def build_datasets(self):
            return {"train": super().build_datasets()["train"]}

        def build_sampler(self, dataset):
            return sorted(range(len(dataset)), key=lambda place: -dataset[place][0][0])
    """
    epoch = flat(order_of(source, {"data": {"validation": 0.2}})[:4])
    assert (len(set(epoch)), epoch) == (32, sorted(epoch, reverse=True))


STREAM = """
    class Lines(data.IterableDataset):
        def __iter__(self):
            for index in range(20):
                yield sample(index + 100 * random.randrange(3))

    class Resumable(data.IterableDataset):
        place = 0

        def __iter__(self):
            while self.place < 20:
                self.place += 1
                assert self.place > self.trusted, "it was read again"
                yield sample(self.place - 1 + 100 * random.randrange(3))
            self.place = self.trusted = 0

        trusted = 0

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = self.trusted = state["place"]

    class Mine(Seen):
        def build_datasets(self):
            return {"train": KIND(), "validation": Lines()}
"""
TEN = {"batches": 10}


@pytest.mark.parametrize("kind", ["Lines", "Resumable"])
def test_a_stream_trains_for_its_batches_pass_after_pass_and_resumes_exactly(folder, order_of, kind):
    source = STREAM.replace("KIND", kind)
    assert [index % 100 for index in flat(order_of(source, TEN))] == [*range(20)] * 3 + [*range(8)]
    rig = finished(folder, NUMBERED + source, TEN)
    assert [row["batch"] for row in rig.metrics()] == [3, 6, 9, 10]
    assert any("state_dict" in warning for warning in rig.warnings()) == (kind == "Lines")


@pytest.mark.slow
@pytest.mark.parametrize("source", [BUCKETS, STREAM.replace("KIND", "Resumable")], ids=["sampler", "stream"])
def test_two_workers_share_the_same_order(process_store, warm, source):
    spec = TEN | {"optimizer": "sgd"}
    team, alone = (
        on_two_workers(process_store, warm, NUMBERED + source, spec | CUT, resumed=True),
        finished(process_store, NUMBERED + source, spec),
    )
    assert [row["loss"] for row in team.metrics()] == pytest.approx([row["loss"] for row in alone.metrics()], abs=1e-5)
    assert team.exactness().status == "verified"


@pytest.mark.parametrize(
    ("sampler", "problem"),
    [
        ("[0, 40]", "the index 40"),
        ("[[0], [-1]]", "the index -1"),
        ("[0.5]", "must yield indices"),
        ("3", "not a int"),
        ("[]", "must yield 1 to"),
    ],
)
def test_a_wrong_sampler_fails_at_once_and_is_named(folder, sampler, problem):
    message = failure(folder, f"class Mine(Base):\n    def build_sampler(self, dataset):\n        return {sampler}")
    assert "build_sampler" in message and problem in message


@pytest.mark.parametrize(
    ("kind", "changes", "problem"),
    [
        ("Lines", {}, "Set batches"),
        ("Lines().__iter__", TEN, "cannot be read again"),
        ("Lines", TEN | {"data": {"test": 0.1}}, "held out"),
    ],
)
def test_a_stream_that_cannot_work_fails_at_once(folder, kind, changes, problem):
    message = failure(folder, NUMBERED + STREAM.replace("KIND", kind), changes)
    assert "build_datasets" in message and problem in message
