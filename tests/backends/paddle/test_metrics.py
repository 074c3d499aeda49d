import numpy as np

from isoeval_paddle.framework import paddle
from isoeval_paddle.metrics import PaddleMetrics

metrics = PaddleMetrics()


def test_labels_in_a_column_are_taken_as_they_are():
    twin = metrics.empty_copy(paddle.metric.Accuracy())
    twin.update(paddle.eye(3), paddle.to_tensor([[0], [1], [0]]))
    assert twin.compute() == 2 / 3


def test_update_gets_a_list_from_compute_as_arrays_and_other_metrics_get_their_labels_as_given():
    class Noting(paddle.metric.Precision):
        def compute(self, scores, truth, weight=1):
            return [truth, weight]

        def update(self, *given):
            self.given = given

        def accumulate(self):
            return self.given

    twin = metrics.empty_copy(Noting())
    twin.update(paddle.eye(2), paddle.to_tensor([0, 1]))
    truth, weight = twin.compute()
    assert (twin.parameters, type(truth), truth.tolist(), weight) == (["scores", "truth"], np.ndarray, [0, 1], 1)
