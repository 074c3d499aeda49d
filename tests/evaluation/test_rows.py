"""Where two axes of an output fit the batch, one batch of another size tells which holds the samples."""

import numpy as np
import pytest

from isoeval import IsoevalWarning, ModelError, convert, evaluate

STEPS = np.random.default_rng(0).normal(size=(16, 8, 3)).astype("float32")


@pytest.mark.parametrize("with_postprocess", [False, True])
def test_a_time_first_output_with_as_many_steps_as_samples_is_stored_by_sample(backend, with_postprocess):
    def time_first(x):
        return convert(convert(x, "numpy").swapaxes(0, 1).copy(), backend)

    options = {"postprocess": lambda _, batch: time_first(batch)} if with_postprocess else {}
    run = evaluate(time_first, convert(STEPS, backend), batch_size=8, backend=backend, **options)
    np.testing.assert_array_equal(run.read("output"), STEPS)


@pytest.mark.parametrize("size", [2, 8])
def test_a_square_output_of_rows_costs_one_more_call_unless_its_axis_is_stated(size):
    x, sizes = STEPS[:, :size, 0], []
    for options, extra in [({}, [3 if size == 2 else 7]), ({"batch_axis": 0}, [])]:
        sizes.clear()
        run = evaluate(lambda x: sizes.append(len(x)) or x, x, batch_size=size, **options)
        np.testing.assert_array_equal(run.read("output"), x)
        assert sizes == [size, *extra, *[size] * (16 // size - 1)]


def test_a_list_is_rows_if_its_length_follows_the_batch_and_else_outputs():
    np.testing.assert_array_equal(evaluate(lambda x: list(x), STEPS, batch_size=8).read("output"), STEPS)
    run = evaluate(lambda x: list(x.swapaxes(0, 1)), STEPS, batch_size=8)
    np.testing.assert_array_equal(np.stack([run.read(name) for name in run.fields], 1), STEPS)


@pytest.mark.parametrize("form", [np.asarray, list])
def test_an_output_of_each_sample_against_the_batch_is_refused_or_left_out(form):
    x = STEPS[:, 0]
    with pytest.raises(ModelError, match=r"\(8, 8\) for 8 samples and \(7, 7\) for 7"):
        evaluate(lambda x: form(x @ x.T), x, batch_size=8)

    def clip(x):
        return {"logits": form(x @ x.T), "embeds": x}

    with pytest.warns(IsoevalWarning, match="left out: 'logits'"):
        assert list(evaluate(clip, x, batch_size=8).fields) == ["outputs/embeds"]
    with pytest.raises(ModelError, match="no row is one sample's own"):
        evaluate(clip, x, batch_size=8, outputs="logits")


def test_a_model_that_takes_one_size_only_has_to_state_the_axis():
    def fixed(x):
        return x.reshape(8, 8, 3)

    with pytest.raises(ModelError, match=r"batch_axis=\{'output': 0\}.*A batch of 7 would have told"):
        evaluate(fixed, STEPS, batch_size=8)
    np.testing.assert_array_equal(evaluate(fixed, STEPS, batch_size=8, batch_axis={"output": 0}).read("output"), STEPS)
