"""Code as people write it, cut and killed, with a new process for every step."""

import pytest

from steptrain.runs import heartbeat
from steptrain.spec import merge
from tests.support.project_rig import UNCUT, ProcessRig

pytestmark = pytest.mark.slow

# The process dies once, in batch 13. So the run resumes at batch 8, and after the kill at batch 10.
KILLING = """
    class Mine(Subject):
        def loss(self, model, batch):
            marker = self.args.get("marker")
            if marker and self._recipe_context.cursor.batch == 12 and not os.path.exists(marker):
                os.mkdir(marker)
                __import__("time").sleep(0.3)  # for the checkpoint's thread
                os._exit(9)
            return super().loss(model, batch)
"""
IMAGES = """
    class Images:
        def __init__(self, augment):
            self.images = np.random.RandomState(4).randint(0, 256, (40, 2, 2, 1), dtype=np.uint8)
            self.augment = augment
        def __len__(self):
            return 40
        def __getitem__(self, index):
            return torch.tensor(self.augment(self.images[index]).reshape(4) / 255, dtype=torch.float32), index % 2
"""
ALBUMENTATIONS = """
    class Subject(Base):
        def build_datasets(self):
            import albumentations as A
            steps = A.Compose([A.HorizontalFlip(), A.OneOf([A.RandomGamma(), A.InvertImg()], p=0.8)], seed={seed})
            return dict(train=Images(lambda image: steps(image=image)["image"]))
"""
CASES = {
    "numpy_generator": """
    class Subject(Base):
        def build_datasets(self):
            rng = np.random.default_rng(11)
            return {"train": Images(lambda image: image // rng.integers(1, 4))}
    """,
    "albumentations_with_a_seed": ALBUMENTATIONS.format(seed=5),
    "albumentations_without_one": ALBUMENTATIONS.format(seed=None),
    "unseeded_split": """
    class Subject(Base):
        def build_datasets(self):
            rows, order = points(56, 1), np.random.default_rng().permutation(56).tolist()
            return {"train": Subset(rows, order[:40]), "validation": Subset(rows, order[40:])}
    """,
    "late_import": """
    class Subject(Base):
        def build_datasets(self):
            from table import ROWS
            train, validation = random_split(TensorDataset(ROWS, (ROWS[:, 0] > 0).long()), [40, 16])
            return {"train": train, "validation": validation}
    """,
    "recurrent_state": """
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.state = nn.LSTMCell(4, 2), None
        def forward(self, inputs):
            if not self.training:
                return self.cell(inputs)[0]
            output, memory = self.cell(inputs, self.state)
            self.state = output.detach(), memory.detach()
            return output
    class Subject(Base):
        def build_model(self):
            return Recurrent()
    """,
    "teacher_through_data": """
    class Subject(Base):
        def build_optimizer(self, model):
            self.teacher = copy.deepcopy(model).eval()
            return super().build_optimizer(model)
        def shift(self, model):
            for mean, weight in zip(self.teacher.parameters(), model.parameters()):
                mean.data = 0.8 * mean.data + 0.2 * weight.data
            return self.teacher(torch.ones(4)).sum().detach()
    """,
    "order_of_a_set": """
    class Subject(Base):
        def shift(self, model):
            return torch.tensor([len(word) for word in {"a", "bb", "ccc", "dddd"}]) * (hash("word") % 97 / 97)
    """,
}
# Albumentations itself is imported by each step, as late as the recipe asks for it.
ITS_LIBRARIES = pytest.mark.preloaded("cv2", "scipy.special", "scipy.stats")
MARKS = {
    "order_of_a_set": pytest.mark.real_processes,
    "albumentations_with_a_seed": ITS_LIBRARIES,
    "albumentations_without_one": ITS_LIBRARIES,
}
TABLE = "import torch; ROWS = torch.randn(56, 4)"


def cut_and_killed(tmp_path):
    marker = {"recipe": {"args": {"marker": str(tmp_path / "killed")}}}
    return marker | {"step": {"batches": 8}, "checkpoint": {"every_batches": 10, "keep_best": 0}}


@pytest.mark.parametrize("case", [pytest.param(case, marks=MARKS.get(case, [])) for case in CASES])
def test_the_weights_are_those_of_an_undisturbed_run(process_store, warm, tmp_path, monkeypatch, case):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    source = IMAGES + CASES[case] + KILLING
    hashes = []
    for _ in range(2):  # the second in the process that the first has used
        uncut = ProcessRig(process_store, source, UNCUT, table=TABLE)
        uncut.executor = warm
        hashes.append(uncut.hash())
    rig = ProcessRig(process_store, source, cut_and_killed(tmp_path), table=TABLE)
    assert [rig.hash()] * 2 == hashes
    assert "exited with code 9" in rig.log()
    assert (rig.exactness().status, rig.exactness().checks) == ("verified", 2)
    if case.startswith("albumentations"):
        assert heartbeat.read(rig.run).environment["package albumentations"][0].isdigit()


def test_a_file_that_changes_before_a_resume_is_reported(process_store, tmp_path):
    source = f"""
    class Subject(Base):
        def build_datasets(self):
            print("built")
            return {{"train": points(40, int(open({str(tmp_path / "seed")!r}).read()))}}
        def shift(self, model):
            print("batch", self._recipe_context.cursor.batch + 1)
            return 0
    """
    (tmp_path / "seed").write_text("1")
    rig = ProcessRig(process_store, source + KILLING, cut_and_killed(tmp_path))
    rig.deliver("TrainActivity", rig.plan().train_payload())
    assert "batch 8\n" in rig.log() and "batch 9\n" not in rig.log() + "\n", "the batch ahead is not logged"
    (tmp_path / "seed").write_text("2")
    rig.finish()
    assert (rig.exactness().status, rig.exactness().batch) == ("broken", 9)
    assert rig.exactness().cause.startswith("The data differs")


def test_each_worker_keeps_its_own_loose_state_and_generators(process_store, warm, tmp_path):
    source = IMAGES + CASES["recurrent_state"] + CASES["numpy_generator"].replace("(Base)", "(Subject)") + KILLING
    workers = {"resources": {"workers": 2}}
    uncut = ProcessRig(process_store, source, UNCUT | workers)
    rig = ProcessRig(process_store, source, merge(cut_and_killed(tmp_path), workers | {"data": {"loader_workers": 1}}))
    uncut.executor = rig.executor = warm
    assert uncut.hash() == rig.hash()
    assert (rig.exactness().status, rig.exactness().checks) == ("verified", 1)


@pytest.mark.preloaded("torchvision")  # and with it the compiler
def test_what_the_compiler_adds_to_a_module_is_not_taken_for_state(process_store):
    source = """
        CALLS = [0]
        class Net(nn.Linear):
            def forward(self, inputs):
                return super().forward(inputs) * len(CALLS)
        class Mine(Base):
            def build_model(self):
                return torch.compile(Net(4, 2), backend="eager")
            def shift(self, model):
                CALLS[0] += 1
                return CALLS[0] / 10
    """
    rig = ProcessRig(process_store, source, {"step": {"batches": 8}})
    rig.finish()
    assert (rig.exactness().status, rig.warnings()) == ("verified", [])
    assert "what training has changed in: <train.py>.CALLS." in rig.log()
