import numpy as np
import pytest

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.core.posterior import Samples
from errbar.likelihoods.gaussian import Gaussian
from errbar.training import schedules
from errbar.training.selection import select_candidate


def test_explicit_epochs_and_batch_size_are_preserved():
    plan = schedules.plan_training(Perceptron(8, (50,), 1), 1000, epochs=7, batch_size=10)
    assert (plan.batch_size, plan.epochs) == (10, 7)


@pytest.mark.parametrize("hidden", [(), (50,), (512, 512)])
@pytest.mark.parametrize("input_count", [1, 20, 2000])
def test_estimated_time_grows_nearly_linearly_with_row_count(input_count, hidden):
    network, costs = Perceptron(input_count, hidden, 1), []
    for row_count in (100, 1000, 10_000, 100_000, 1_000_000):
        plan = schedules.plan_training(network, row_count, epochs=None, batch_size=None)
        steps = plan.epochs * -(-row_count // plan.batch_size)
        assert steps >= schedules.MIN_STEP_COUNT
        costs.append(steps * schedules.estimate_step_seconds(network, plan.batch_size))
    assert max(np.divide(costs[1:], costs[:-1])) <= 12


def test_default_candidate_is_replaced_only_by_a_significantly_better_one():
    network, y = Perceptron(1, (), 1), np.tile([-0.9, 1.1], 500)

    def build_constant_model(mean):
        return Samples(network, Gaussian(), network.asarray([[0, mean, 0]]))

    candidates = [build_constant_model(0.0), build_constant_model(3.0), build_constant_model(0.1)]
    rows = ArrayData.from_arrays(np.zeros((1000, 1)), y)
    assert select_candidate([(candidates, rows.take_rows(slice(20)))], [0, 1, 1]) == 0
    assert select_candidate([(candidates, rows)], [0, 1, 1]) == 2
