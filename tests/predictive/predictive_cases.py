"""Predictive distributions with known properties, shared by the tests."""

import numpy as np

from errbar.likelihoods.categorical import Categorical
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.predictive.chunks import OutputChunks, Outputs


def build_dist(likelihood, outputs, **options):
    return likelihood.build_predictive(OutputChunks.from_outputs(outputs), **options)


def build_gaussian_mixture(means, stds):
    """Return a Gaussian mixture. Both arguments have the shape (samples, rows, targets)."""
    likelihood = Heteroscedastic(means.shape[-1])
    values = np.concatenate([means, likelihood.to_raw_scale(stds)], axis=-1)
    return build_dist(likelihood, Outputs(values, np.zeros((len(values), 0))))


def build_miscalibrated(row_count, factor, seed=0, noise=np.random.Generator.standard_normal):
    """Return a distribution whose std is `factor` (targets,) times the true std, and `y`."""
    rng, shape = np.random.default_rng(seed), (row_count, np.size(factor))
    mean, std = rng.normal(0, 5, shape), rng.uniform(0.5, 2, shape)
    dist = build_gaussian_mixture(mean[None], (factor * std)[None])
    return dist, (mean + std * noise(rng, shape)).reshape(dist.shape)


def build_classifier(row_count, class_count, logit_scale=1.0):
    """Return a distribution whose logits are `logit_scale` times the true ones, and `y`."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (row_count, class_count))
    y = np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
    outputs = Outputs(logit_scale * logits[None], None)
    return build_dist(Categorical(class_count), outputs), y
