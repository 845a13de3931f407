import numpy as np
import pytest
from scipy import special, stats

from errbar.backends.numba.perceptron import Perceptron
from errbar.likelihoods.categorical import Categorical
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.methods.auto import stacking
from errbar.methods.auto.stacking import HeldOutOutputs, allocate_samples, stack_members
from errbar.methods.mcmc.shrinkage import ShrunkSamples


def build_outputs(values, y):
    return [HeldOutOutputs(values, np.zeros((len(values), 0)), y[:, None])]


def test_stacking_recovers_mixture_weights():
    rng = np.random.default_rng(0)
    y = rng.normal(size=4000) + 3 * (rng.random(4000) < 0.2)
    log_densities = stats.norm.logpdf(y, np.array([[0], [3], [9]]))
    weights = stacking.compute_stacking_weights(log_densities, np.ones(4000))
    assert weights == pytest.approx([0.8, 0.2, 0], abs=0.02)


def test_recalibration_recovers_the_noise_and_a_poor_member_gets_no_weight():
    y = 0.6 * np.random.default_rng(0).normal(size=2000)
    outputs = build_outputs(np.zeros((1, 2000, 2)), y)
    poor = stats.norm.logpdf(y, 0, 30)
    weights, setting = stack_members([outputs], [poor], Heteroscedastic(), np.ones(2000))
    assert np.exp(setting.log_noise_factor + stacking.LOG_NOISE_FACTOR_BIAS) == pytest.approx(
        0.6, rel=0.05
    )
    assert weights[1] < 0.01


@pytest.mark.parametrize(("is_error_real", "expected"), [(False, 0.3), (True, 1)])
def test_spread_shrinks_only_if_the_samples_overstate_the_error(is_error_real, expected):
    rng = np.random.default_rng(0)
    means, errors = 3 * rng.normal(size=3000), 3 * rng.normal(size=(33, 3000))
    y = rng.random(3000) < special.expit(means + is_error_real * errors[0])
    values = np.stack([0 * errors[1:], means + errors[1:]], axis=-1)
    _, setting = stack_members([build_outputs(values, 1.0 * y)], [], Categorical(), np.ones(3000))
    assert setting.spread == pytest.approx(expected, abs=0.15)


def test_shrunk_mean_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    network, x = Perceptron(1, (4,), 2, "tanh"), np.array([[0.3]], np.float32)
    thetas = network.asarray(rng.normal(size=(5, network.weight_count)))
    posterior = ShrunkSamples(network, Categorical(), thetas, 0.4)
    above, below = (posterior.predict_dist(x + step).probs[0, 1] for step in (0.01, -0.01))
    gradient = posterior.compute_mean_gradient(x, np.array([[0, 1]], np.float32))
    assert gradient[0, 0] == pytest.approx((above - below) / 0.02, rel=0.01)


def test_sample_counts_are_proportional_and_sum_to_the_total():
    weights = np.random.default_rng(0).dirichlet(np.ones(7))
    counts = allocate_samples(weights, 50)
    assert counts.sum() == 50
    assert abs(counts - 50 * weights).max() <= 1
