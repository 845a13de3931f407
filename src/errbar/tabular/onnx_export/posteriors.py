"""`Posterior.compute_outputs` for traced features, which are not split into chunks of rows."""

from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np

from errbar.core.posterior import Posterior
from errbar.curvature.jacobian import build_block_jacobians
from errbar.export.onnx.tensor import TracingError, broadcast_to, convert_operand
from errbar.methods.laplace.links import select_link
from errbar.methods.laplace.posterior import LaplacePosterior
from errbar.methods.pbp.posterior import PropagatedGaussian
from errbar.methods.variational.posterior import MeanFieldGaussian
from errbar.predictive.chunks import Outputs
from errbar.tabular.onnx_export.networks import convert_network


@singledispatch
def trace_outputs(posterior: Posterior, x: Any) -> Outputs:
    """Return the outputs of `posterior` for the traced features `x`."""
    if isinstance(posterior, MeanFieldGaussian) and posterior.sample_activations:
        raise TracingError('sampled activations; refit with predict_by="weights"')
    return replace(posterior, network=convert_network(posterior.network)).compute_outputs(x)


@trace_outputs.register
def _trace_propagated_moments(posterior: PropagatedGaussian, x: Any) -> Outputs:
    return posterior.compute_outputs(x, row_slices=[slice(None)])


@trace_outputs.register
def _trace_linearized_outputs(posterior: LaplacePosterior, x: Any) -> Outputs:
    theta: Any = posterior.theta
    weights, noise = np.split(theta, [posterior.network.weight_count])
    linearized = posterior.linearized_network
    linearization = convert_network(posterior.network).linearize(weights, x)
    mean = linearization.outputs.astype(float)
    identity = convert_operand(np.eye(mean.shape[1])[:, None], float, mean)
    directions: Any = broadcast_to(identity, (len(identity), *mean.shape))
    jacobians = build_block_jacobians(linearization, directions, linearized.first_block)
    link, scale = select_link(posterior.likelihood, posterior.normal_samples), posterior.logit_scale
    is_gaussian = posterior.likelihood.is_homoscedastic_gaussian
    joint = link.is_joint and not is_gaussian
    covariance = posterior.precision.compute_covariance(linearized.blocks, jacobians, joint=joint)
    if is_gaussian:
        return Outputs(mean[None], noise[None], covariance)
    values = link.sample_outputs(scale * mean, scale**2 * covariance)
    return Outputs(values, np.tile(noise, (len(values), 1)))
