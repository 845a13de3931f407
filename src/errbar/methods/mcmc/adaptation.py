"""HMC warm-up: adaptation of the step size, the mass and the trajectory length."""

import math

import numpy as np

from errbar.core.network import Network
from errbar.methods.mcmc.hmc_chain import HMCChain, TrajectorySettings

INITIAL_STEP_SIZE = 0.05
MAX_STEP_SIZE = 0.8
"""The mass gives each weight a period of 2π, so larger steps approach instability."""
MIN_LEAPFROG_STEPS = 4
MAX_CURVATURE_ENERGY_ERROR = 10.0
"""A trajectory with a larger energy error is unstable, and would overestimate the curvature."""
STAGE_ENDS = (0.1, 0.3, 0.7, 1.0)
"""Fractions of the warm-up. Dual averaging restarts in each stage; the last has a fixed mass."""
MAX_PROBE_COUNT = 5
"""The trajectories that measure the U-turn length before each stage."""
U_TURN_FRACTION = 0.6
"""On a Gaussian, the end of a trajectory is independent of its start halfway to the U-turn."""


class DualAveraging:
    """Step size adaptation by Nesterov's dual averaging (Hoffman and Gelman, 2014, algorithm 5).

    Args:
        step_size: The initial step size, toward which the iterates shrink.
        target_acceptance: The mean acceptance probability to reach.
    """

    # γ is four times the paper's: one Metropolis probability is noisier than the mean over a tree.
    SHRINKAGE, ITERATION_OFFSET, DECAY_EXPONENT = 0.2, 10, 0.75

    def __init__(self, step_size: float, target_acceptance: float) -> None:
        self.step_size = self.averaged_step_size = self._initial_step_size = step_size
        self._target_acceptance, self._update_count, self._error_sum = target_acceptance, 0, 0.0

    def update_step_size(self, acceptance: float) -> None:
        """Update `step_size` and `averaged_step_size` with one trajectory's `acceptance`."""
        self._update_count = count = self._update_count + 1
        self._error_sum += acceptance - self._target_acceptance
        gain = math.sqrt(count) / (self.SHRINKAGE * (count + self.ITERATION_OFFSET))
        step_size = self._initial_step_size * math.exp(gain * self._error_sum)
        self.step_size = min(step_size, MAX_STEP_SIZE)
        ratio = self.step_size / self.averaged_step_size
        self.averaged_step_size *= ratio ** (count**-self.DECAY_EXPONENT)


def pool_hidden_units(network: Network, values: np.ndarray) -> np.ndarray:
    """Return `values`, shaped like theta, averaged over the hidden units of each dense block.

    The posterior is invariant to permutations of the units, and a chain that mixes exchanges their
    roles. A mass that is adapted to the role of each unit during warm-up would become invalid.
    """
    pooled = values.copy()
    for block in network.blocks:
        matrix = block.get_matrix(pooled)
        if block.kind == "dense" and block != network.blocks[-1]:
            matrix[...] = matrix.mean(axis=0)
        if block.kind == "dense" and block != network.blocks[0] and block.column_count > 1:
            matrix[:, :-1] = matrix[:, :-1].mean(axis=1, keepdims=True)
    return pooled


def run_warmup(
    chain: HMCChain,
    trajectory_count: int,
    target_acceptance: float,
    leapfrog_steps: int,
    tunes_length: bool,
) -> TrajectorySettings:
    """Advance `chain` by `trajectory_count` trajectories, and return the adapted settings.

    Args:
        chain: The chain to advance.
        trajectory_count: The length of the warm-up.
        target_acceptance: The target of dual averaging.
        leapfrog_steps: The mean trajectory length, or its maximum if `tunes_length`.
        tunes_length: Whether to shorten trajectories to `U_TURN_FRACTION` of the first U-turn.
    """
    curvature = np.full(len(chain.position.theta), float(chain.row_count))
    settings = TrajectorySettings(INITIAL_STEP_SIZE, leapfrog_steps, curvature)
    start = update_count = 0
    for stage, fraction in enumerate(STAGE_ENDS):
        stop = math.ceil(fraction * trajectory_count)
        # Early trajectories are short, because the mass is not yet adapted.
        length = min(max(leapfrog_steps * min(3 * fraction, 1), MIN_LEAPFROG_STEPS), leapfrog_steps)
        if tunes_length and stage > 0:
            count = min(math.ceil(trajectory_count / 50), MAX_PROBE_COUNT)
            max_steps = round(length / U_TURN_FRACTION)
            lengths = [chain.measure_u_turn(settings, max_steps) for _ in range(count)]
            length = max(U_TURN_FRACTION * float(np.mean(lengths)), MIN_LEAPFROG_STEPS)
        adapter = DualAveraging(settings.step_size, target_acceptance)
        for _ in range(start, stop):
            settings = TrajectorySettings(adapter.step_size, length, curvature)
            transition = chain.run_transition(settings)
            adapter.update_step_size(transition.acceptance)
            if fraction < 1 and transition.energy_error < MAX_CURVATURE_ENERGY_ERROR:
                update_count += 1
                rate = min(0.5, 4 / update_count)
                observed = pool_hidden_units(chain.network, transition.curvature)
                curvature = curvature + rate * (observed - curvature)
        settings, start = TrajectorySettings(adapter.averaged_step_size, length, curvature), stop
    return settings
