import pytest
import torch
import torchmetrics

from isoeval_torch.metrics import TorchMetrics

metrics = TorchMetrics()


class Noting(torchmetrics.Metric):
    def update(self, *given):
        self.given, self.had_gradients = given, torch.is_grad_enabled()

    def compute(self):
        return self.given, self.had_gradients


def test_a_copy_neither_copies_a_process_group_nor_waits_for_it(world):
    def gather(*args, **kwargs):
        raise AssertionError("It synchronised.")

    twin = metrics.empty_copy(torchmetrics.SumMetric(process_group=world, dist_sync_fn=gather))
    twin.update(torch.tensor([1.0, 2.0]))
    assert twin.compute() == 3


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_nested_tensors_reach_the_metrics_device_without_gradients():
    twin = metrics.empty_copy(Noting().to("meta"))
    twin.update([{"boxes": torch.ones(1), "name": "a"}], torch.ones(1))
    (([first], second), had_gradients) = twin.compute()
    assert (first["boxes"].is_meta, first["name"], second.is_meta, had_gradients) == (True, "a", True, False)


@pytest.mark.parametrize("metric", [Noting(), torchmetrics.MetricCollection([])])
def test_a_metric_that_names_nothing_takes_predictions_and_targets(metric):
    assert metrics.empty_copy(metric).parameters == ["preds", "target"]


def test_a_collection_takes_what_its_most_demanding_member_does():
    class Weighted(Noting):
        def update(self, scores, truth, weights):
            self.given, self.had_gradients = (scores, truth, weights), False

    members = {"a": torchmetrics.MeanSquaredError(), "b": Weighted()}
    twin = metrics.empty_copy(torchmetrics.MetricCollection(members, compute_groups=False))
    assert twin.parameters == ["scores", "truth", "weights"]
    twin.update(torch.tensor([1.0]), torch.tensor([3.0]), torch.tensor([5.0]))
    assert twin.compute() == {"a": 4, "b": ((1, 3, 5), False)}
