"""What any build method has made is there, as trained, wherever the model is scored or used."""

from steptrain.training.inference.evaluate import evaluate
from steptrain.training.inference.predict import predict
from steptrain.training.inference.trained import Trained
from steptrain.uploads.chunks import store_fetch
from tests.support.project_rig import UNCUT, finished

SOURCE = """
    class Mine(Base):
        scheduler_interval = "epoch"
        weight = floor = 0
        def build_sampler(self, dataset):
            self.weight = len(dataset)
            return range(len(dataset))
        def build_optimizer(self, model):
            self.head = nn.Sequential(nn.Linear(2, 2))
            return torch.optim.SGD([*model.parameters(), *self.head.parameters()], 0.1)
        def build_scheduler(self, optimizer):
            self.floor = self.total_batches
        def loss(self, model, batch):
            return F.cross_entropy(self.head(model(batch[0])), batch[1])
        def metrics(self, model, batch):
            return {"head": self.head[0].bias[0], "weight": self.weight, "floor": self.floor}
        def predict(self, model, paths):
            yield {name: float(value) for name, value in self.metrics(model, None).items()}
"""


def test_a_new_process_scores_and_predicts_as_the_last_validation_did(folder):
    rig = finished(folder, SOURCE, UNCUT)
    expected = rig.metrics("epoch")[-1]["validation"]
    assert (expected["weight"], expected["floor"]) == (40, 15)
    assert rig.now.result.metrics["validation"] == expected
    trained = Trained(rig.model_state(), store_fetch(folder))
    assert evaluate(trained, None, {})["metrics"]["validation"] == expected
    assert [{name: float(f"{value:.12g}") for name, value in row.items()} for row in predict(trained, [])] == [expected]
