"""The sampling phase of an HMC chain, and what it records."""

from typing import Any, NamedTuple

import numpy as np

from errbar.methods.mcmc.hmc_chain import HMCChain, TrajectorySettings
from errbar.training.monitor import RunReporter

DIVERGENCE_THRESHOLD = 1000.0
MONITORED_ROW_COUNT, MONITORED_OUTPUT_COUNT = 32, 4


class HMCTrace(NamedTuple):
    """The results of one chain.

    Attributes:
        thetas: The retained samples, (draws, parameters).
        monitored: Predictions for a few rows, and the log-likelihood: (samples, quantities).
            Unlike the weights, these are invariant to permutations of the hidden units.
        curve: The number and the log-likelihood of each trajectory, (warmup + samples, 2).
        acceptance: The mean acceptance probability after warm-up.
        divergence_count: The trajectories after warm-up whose energy error exceeded
            `DIVERGENCE_THRESHOLD`.
        step_size: The adapted mean step size.
        leapfrog_steps: The mean trajectory length.
    """

    thetas: np.ndarray
    monitored: np.ndarray
    curve: np.ndarray
    acceptance: float
    divergence_count: int
    step_size: float
    leapfrog_steps: float


def run_sampling(
    chain: HMCChain, settings: TrajectorySettings, trajectory_count: int, draws: int, x: Any
) -> HMCTrace:
    """Run `trajectory_count` trajectories, retain `draws` samples and monitor the inputs `x`."""
    indices = np.linspace(trajectory_count - 1, -1, draws, endpoint=False).round().astype(int)
    network, retained = chain.network, set(indices.tolist())
    thetas, monitored, acceptance_sum, divergence_count = [], [], 0.0, 0
    reporter = RunReporter(trajectory_count, chain.row_count)
    for index in range(trajectory_count):
        transition = chain.run_transition(settings)
        acceptance_sum += transition.acceptance
        divergence_count += transition.energy_error > DIVERGENCE_THRESHOLD
        theta, log_likelihood, _ = chain.position
        reporter.report_epoch(index + 1, log_likelihood)
        outputs = network.compute_outputs(network.asarray(theta[None]), x)
        means = network.to_numpy(chain.likelihood.compute_mean(outputs))[0]
        monitored.append(
            np.append(means[:MONITORED_ROW_COUNT, :MONITORED_OUTPUT_COUNT], log_likelihood)
        )
        if index in retained:
            thetas.append(theta)
    return HMCTrace(
        thetas=np.array(thetas),
        monitored=np.array(monitored),
        curve=np.array(list(enumerate(chain.log_likelihoods, start=1))),
        acceptance=acceptance_sum / trajectory_count,
        divergence_count=divergence_count,
        step_size=settings.step_size,
        leapfrog_steps=settings.leapfrog_steps,
    )
