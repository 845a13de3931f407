from dataclasses import replace

import numpy as np
import pytest
from predictive_cases import build_dist
from scipy import special, stats

from errbar.likelihoods.bernoulli import Bernoulli
from errbar.likelihoods.categorical import Categorical
from errbar.predictive.calibration import TemperatureCalibration
from errbar.predictive.chunks import Outputs
from errbar.predictive.inflation import OodInflation


def test_probabilities_are_averaged_and_entropy_is_decomposed():
    logits = np.random.default_rng(0).normal(0, 2, (6, 300, 3))
    probs, classes = special.softmax(logits, axis=-1), np.array(["a", "b", "c"])
    dist = build_dist(Categorical(3), Outputs(logits, None), classes=classes)
    np.testing.assert_allclose(dist.probs, probs.mean(axis=0))
    np.testing.assert_allclose(dist.entropy, stats.entropy(probs.mean(axis=0), axis=-1))
    np.testing.assert_allclose(dist.aleatoric, stats.entropy(probs, axis=-1).mean(axis=0))
    np.testing.assert_allclose(dist.epistemic + dist.aleatoric, dist.entropy)
    np.testing.assert_allclose(dist.log_prob(["b"] * 300), np.log(dist.probs[:, 1]))
    np.testing.assert_array_equal(dist.label, classes[dist.probs.argmax(axis=1)])
    np.testing.assert_allclose((dist.sample(3000, 0) == "c").mean(0), dist.probs[:, 2], atol=0.04)
    assert np.all(dist.log_prob("unknown") == -np.inf)


def test_large_logits_give_finite_log_probs_and_inflation_mixes_in_frequencies():
    outputs = Outputs(np.array([[[0.0, 5000.0]]], np.float32), None)
    dist = build_dist(Categorical(2), outputs)
    assert (dist.log_prob([0]), dist.entropy, dist.epistemic) == (-5000, 0, 0)
    inflated = replace(dist, inflation=OodInflation(np.ones(1), np.array([0.4, 0.6])))
    np.testing.assert_allclose(inflated.probs, [[0.2, 0.8]])
    assert inflated.epistemic == pytest.approx(stats.entropy([0.2, 0.8]))


def test_multilabel_distribution_matches_independent_bernoullis():
    rng = np.random.default_rng(0)
    logits, y = rng.normal(0, 2, (5, 8, 3)), rng.integers(2, size=(8, 3)).astype(float)
    dist = build_dist(Bernoulli(3), Outputs(logits, None))
    expected = stats.bernoulli(special.expit(logits).mean(axis=0))
    np.testing.assert_allclose(dist.probs, expected.mean())
    np.testing.assert_allclose(dist.log_prob(y), expected.logpmf(y))
    np.testing.assert_allclose(dist.entropy, expected.entropy().sum(axis=1))


def test_temperature_is_applied_before_inflation():
    dist = build_dist(Categorical(2), Outputs(np.log([[[0.1, 0.9]]]), None))
    inflation = OodInflation(np.ones(1), np.array([0.4, 0.6]))
    adjusted = replace(dist, inflation=inflation).with_calibration(TemperatureCalibration(2.0))
    np.testing.assert_allclose(adjusted.probs, [[(0.25 + 0.4) / 2, (0.75 + 0.6) / 2]])
    assert adjusted.aleatoric == pytest.approx(stats.entropy([0.25, 0.75]) / 2)
