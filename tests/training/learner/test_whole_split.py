"""Metrics over a whole split do not depend on batch size, cuts or workers, and equal scikit-learn's."""

import pytest
import torch

from steptrain.views.runs import run_view
from tests.support.project_rig import exact, failure, finished, on_two_workers
from tests.support.rig import Rig
from tests.support.search_rig import SearchRig

# Each step does one batch, so every validation and the evaluation are cut inside.
SHREDDED = {"step": {"seconds": 1e-9}}
SHORT = {"batches": 3, "optimizer": {"lr": 0.1}}
RARE_LAST = """
    def rare_last(count, seed):
        inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
        labels = (inputs[:, 0] + inputs[:, 3] > 0).long() + (inputs[:, 0] > 1).long()
        return TensorDataset(inputs[labels.argsort(stable=True)], labels.sort().values)

    class Three(Base):
        def build_datasets(self):
            return {"train": rare_last(40, 1), "validation": rare_last(75, 2), "test": rare_last(75, 2)}

        def build_model(self):
            return nn.Linear(4, 3)
"""
WAYS = {
    "built in": """
    Mine = Three
    """,
    "collect and reduce": """
    from sklearn import metrics

    class Mine(Three):
        def collect(self, model, batch):
            return {"truth": batch[1].tolist(), "chances": model(batch[0]).softmax(1)}

        def reduce(self, collected):
            truth, chances = collected["truth"], collected["chances"]
            return {
                "f1": metrics.f1_score(truth, chances.argmax(1), average="macro"),
                "auc": metrics.roc_auc_score(truth, chances, multi_class="ovr"),
                "balanced_accuracy": metrics.balanced_accuracy_score(truth, chances.argmax(1)),
            }
    """,
    "torchmetrics": """
    from torchmetrics import MetricCollection, classification as c

    class Mine(Three):
        def __init__(self):
            scores = {"f1": c.MulticlassF1Score, "auc": c.MulticlassAUROC, "balanced_accuracy": c.MulticlassRecall}
            self.scores = MetricCollection({name: kind(3) for name, kind in scores.items()})

        def loss(self, model, batch):
            self.scores["f1"].update(batch[1], batch[1])  # which must not count
            return super().loss(model, batch)

        def metrics(self, model, batch):
            self.scores.update(model(batch[0]), batch[1])
            return self.scores
    """,
}


def assert_like_scikit_learn(rig):
    from sklearn import metrics

    inputs = torch.randn(75, 4, generator=torch.Generator().manual_seed(2))
    truth = (inputs[:, 0] + inputs[:, 3] > 0).long() + (inputs[:, 0] > 1).long()
    chances = (inputs @ rig.weights()["weight"].T + rig.weights()["bias"]).softmax(1)
    expected = {
        "f1": metrics.f1_score(truth, chances.argmax(1), average="macro"),
        "auc": metrics.roc_auc_score(truth, chances, multi_class="ovr"),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, chances.argmax(1)),
    }
    assert 0.1 < expected["f1"] < 0.99
    for found in (rig.metrics()[-1]["validation"], rig.now.result.metrics["test"]):
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_f1_and_auc_equal_scikit_learns_at_any_batch_size_cut_or_number_of_workers(process_store, warm, way):
    source = RARE_LAST + WAYS[way]
    for size in (2, 32):
        assert_like_scikit_learn(finished(process_store, source, SHORT | {"batch_size": size}))
    assert_like_scikit_learn(exact(process_store, source, SHORT | {"batch_size": 5}, SHREDDED))
    assert_like_scikit_learn(on_two_workers(process_store, warm, source, SHORT | SHREDDED | {"batch_size": 4}))


PERFECT = """
    class Mine(Base):
        def build_datasets(self):
            labels = (torch.arange(320) >= 288).long()
            inputs = labels[:, None] * 2.0 - 1 + torch.zeros(4)
            return {"train": points(8, 1), "validation": TensorDataset(inputs, labels)}

"""


def test_a_perfect_classifier_scores_one_and_gets_its_report_by_class(folder):
    source = """
        def collect(self, model, batch):
            return {"labels": batch[1], "scores": batch[0][:, 0]}

        def metrics(self, model, batch):
            return {}
    """
    result = finished(folder, PERFECT + source, {"epochs": 1, "monitor": "f1"}).now.result
    assert result.metrics["validation"] == {"auc": 1, "balanced_accuracy": 1, "f1": 1}
    assert result.confusion_matrix == [[288, 0], [0, 32]]


def test_a_mean_of_batches_that_is_named_f1_gets_a_warning(folder):
    source = """
        def metrics(self, model, batch):
            return {"macro_f1": batch[1].float().mean(), "loss": 0}
    """
    assert "collect and reduce" in finished(folder, PERFECT + source, {"epochs": 1}).warnings()[0]


def test_a_class_that_is_never_predicted_gets_a_warning(folder):
    source = """
        class Mine(Base):
            def build_model(self):
                return nn.Sequential(nn.Linear(4, 2), nn.Threshold(9, 0))
    """
    rig = finished(folder, source, {"epochs": 1})
    assert "never predicts class 1" in run_view(rig.settings, rig.record, rig.now).warnings[-1]


def test_further_splits_are_scored_and_can_be_monitored(folder):
    source = """
        class Mine(Base):
            def build_datasets(self):
                further = {"val_hard": points(40, 3), "test": points(40, 3), "test_easy": points(16, 2)}
                return super().build_datasets() | further
    """
    rig = exact(folder, source, {"epochs": 1, "monitor": "validation_hard/f1"}, SHREDDED)
    last, result = rig.metrics()[-1]["validation"], rig.now.result
    assert result.metrics["test"] == {name[5:]: value for name, value in last.items() if name.startswith("hard/")}
    assert result.metrics["test_easy"] == {name: value for name, value in last.items() if "/" not in name}
    assert (result.best.value, result.accuracy) == (last["hard/f1"], last["hard/accuracy"])


def test_a_built_in_model_can_be_monitored_and_searched_on_them(folder):
    monitored = Rig(folder, {"monitor": "auc"})
    assert monitored.finish()[0].best.value == max(row["validation"]["auc"] for row in monitored.metrics())
    space = {"optimizer.lr": {"type": "categorical", "vals": [1e-7, 0.05]}}
    search = SearchRig(
        folder, {"data": {"validation": 0.3}, "search": {"searcher": "grid", "metric": "f1", "space": space}}
    )
    table, winner, _ = search.finish()
    assert (winner, table[1]["metric"] > table[0]["metric"]) == ("t2", True)


@pytest.mark.parametrize(
    ("hook", "body"),
    [
        ("collect(self, model, batch)", "None"),
        ("collect(self, model, batch)", "{'sum': batch[1].sum()}"),
        ("reduce(self, collected)", "0.5"),
        ("reduce(self, collected)", "{'all': collected['scores']}"),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_fails_before_any_training(folder, hook, body):
    message = failure(folder, f"class Mine(Base):\n    def {hook}:\n        return {body}")
    assert f"the recipe's {hook.partition('(')[0]} must" in message


@pytest.mark.parametrize(
    ("body", "changes", "problem"),
    [("int('no')", {}, "ValueError"), ("{'f1': 1}", {"monitor": "fl"}, "fl is not reported")],
)
def test_a_reduce_that_cannot_work_fails_before_any_training(folder, body, changes, problem):
    source = f"class Mine(Base):\n    def reduce(self, collected):\n        return {body}"
    assert problem in failure(folder, source, changes)


def test_single_scores_give_the_same_report_at_any_batch_size(folder):
    source = """
        def collect(self, model, batch):
            return {"labels": batch[1], "scores": batch[1] * 1.25 - 1}

        def metrics(self, model, batch):
            return {}
    """
    rig = finished(folder, PERFECT + source, {"epochs": 1, "batch_size": 2})
    assert rig.now.result.confusion_matrix == [[288, 0], [0, 32]]


@pytest.mark.parametrize("scores", ["F.one_hot(batch[1], 2).float()", "batch[1].float()"])
def test_collected_scores_count_and_not_an_output_that_only_looks_like_scores(folder, scores):
    source = f"""
        class Mine(Base):
            def build_model(self):
                return nn.Linear(4, 6)
            def collect(self, model, batch):
                return {{"labels": batch[1], "scores": {scores}}}
    """
    result = finished(folder, source, {"epochs": 1}).now.result
    assert (result.accuracy, [each.recall for each in result.per_class]) == (1, [1, 1])
