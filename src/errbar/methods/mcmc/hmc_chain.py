"""One HMC chain: its state and its transition kernel. Energies are in float64."""

import math
from typing import NamedTuple

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.likelihoods.base import Likelihood
from errbar.methods.mcmc.leapfrog import LeapfrogIntegrator, Position
from errbar.training.optimizer import NOISE_PRIOR_PRECISION
from errbar.training.priors import GaussianPrior

U_TURN_CHECK_GROWTH = 0.2
"""The fraction by which a trajectory is extended between two checks for a U-turn."""
STEP_SIZE_JITTER = (0.5, 1.5)


class TrajectorySettings(NamedTuple):
    """The parameters of the transition kernel that warm-up adapts.

    Attributes:
        step_size: The mean step size.
        leapfrog_steps: The mean trajectory length.
        curvature: The likelihood's term of the diagonal mass, shaped like theta.
    """

    step_size: float
    leapfrog_steps: float
    curvature: np.ndarray


class Transition(NamedTuple):
    """The statistics of one trajectory.

    Attributes:
        energy_error: The increase of the Hamiltonian; infinite after an overflow.
        curvature: The mean square gradient of the log-posterior minus the prior precision. In
            equilibrium its expectation is the likelihood's mean curvature.
    """

    energy_error: float
    curvature: np.ndarray

    @property
    def acceptance(self) -> float:
        return math.exp(-max(self.energy_error, 0.0))


class HMCChain:
    """A Markov chain that alternates Gibbs steps on the prior precisions with HMC steps on theta.

    Args:
        network: The network whose weights are sampled.
        likelihood: The likelihood of the targets.
        data: The training rows.
        prior: The prior of the weights.
        theta: The initial weights and noise parameters.
        fixed_indices: The indices of the entries of `theta` that are not sampled.
        rng: This chain's generator.

    Attributes:
        position: The current state.
        log_likelihoods: The log-likelihood after each transition so far.
    """

    def __init__(
        self,
        network: Network,
        likelihood: Likelihood,
        data: Data,
        prior: GaussianPrior,
        theta: np.ndarray,
        fixed_indices: list[int],
        rng: np.random.Generator,
    ) -> None:
        self.network, self.likelihood, self.row_count = network, likelihood, data.row_count
        self._prior, self._fixed_indices, self._rng = prior, fixed_indices, rng
        self._integrator = LeapfrogIntegrator(network, likelihood, data, rng)
        self._precision = np.full(len(theta), NOISE_PRIOR_PRECISION)
        self.position = self._integrator.evaluate_position(theta)
        self.log_likelihoods: list[float] = []

    def run_transition(self, settings: TrajectorySettings) -> Transition:
        """Take one Gibbs step and one Metropolis step."""
        rng, integrator = self._rng, self._integrator
        momentum, inverse_mass = self._start_trajectory(settings)
        # Jitter avoids periodic trajectories and lets the chain leave high-curvature regions.
        length = max(round(settings.leapfrog_steps * rng.uniform(0.5, 1.5)), 1)
        step_size = settings.step_size * rng.uniform(*STEP_SIZE_JITTER)

        def compute_energy(position: Position, momentum: np.ndarray) -> float:
            squares = self._precision @ position.theta**2 + inverse_mass @ momentum**2
            return float(0.5 * squares - position.log_likelihood)

        with np.errstate(all="ignore"):  # A trajectory that overflows is rejected.
            proposal, end_momentum, squares = integrator.run_steps(step_size, length)
            error = compute_energy(proposal, end_momentum) - compute_energy(self.position, momentum)
            curvature = squares / length - self._precision
        transition = Transition(error if math.isfinite(error) else math.inf, curvature)
        if rng.random() < transition.acceptance:
            self.position = proposal
        self.log_likelihoods.append(self.position.log_likelihood)
        return transition

    def measure_u_turn(self, settings: TrajectorySettings, max_steps: int) -> int:
        """Return the steps, up to `max_steps`, until a trajectory's distance from its start peaks.

        This is the criterion of Hoffman and Gelman (2014), in the metric of the mass. `position`
        does not change, because a trajectory that ends at its U-turn is not reversible.
        """
        self._start_trajectory(settings)
        step_count = 0
        while step_count < max_steps:
            extension = min(1 + int(U_TURN_CHECK_GROWTH * step_count), max_steps - step_count)
            step_count += extension
            with np.errstate(all="ignore"):
                end, momentum, _ = self._integrator.run_steps(settings.step_size, extension)
                if not (end.theta - self.position.theta) @ momentum > 0:
                    break
        return step_count

    def _start_trajectory(self, settings: TrajectorySettings) -> tuple[np.ndarray, np.ndarray]:
        """Sample the precisions and load the integrator; return the momentum and inverse mass."""
        rng, size = self._rng, self.network.weight_count
        self._precision[:size] = self._prior.sample_precision(self.position.theta[:size], rng)
        inverse_mass = 1 / (np.maximum(settings.curvature, 0) + self._precision)
        momentum = rng.standard_normal(len(inverse_mass)) / np.sqrt(inverse_mass)
        inverse_mass[self._fixed_indices] = 0
        self._integrator.load_state(self.position, momentum, inverse_mass, self._precision)
        return momentum, inverse_mass
