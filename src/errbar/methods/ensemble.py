"""Deep ensembles (Lakshminarayanan, Pritzel and Blundell, 2017).

    p(y | x, D) ≈ (1/M)·Σ p(y | x, θ_m)

Each θ_m is trained on all rows, with its own initialization and batch order. By default the
marginal likelihood sets the prior and the noise, which training residuals would underestimate.

Under one prior, members converge to nearly the same function even out of distribution. So by
default the prior precision varies between members, and some are anchored: their prior mean is a
sample from the prior (Pearce, Leibfried and Brintrup, 2020).
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.core.posterior import Samples
from errbar.likelihoods.base import Likelihood
from errbar.methods.map_based import MAPBasedMethod
from errbar.methods.presets import PublishedMethod
from errbar.serialization.registry import stored
from errbar.training.fixed_prior import FixedPriorTrainer
from errbar.training.optimizer import initialize_theta
from errbar.utils.arrays import Array, get_namespace
from errbar.utils.limits import check_limit
from errbar.utils.parallel import parallel_map
from errbar.utils.validation import is_integer

MIN_DECAY_FACTOR = 0.25
MEMBER_EFFORT, ANCHORED_MEMBER_EFFORT = 0.4, 0.25
DEFAULT_ANCHOR_PRECISION = 1.0
"""The prior precision of anchored members if the other members have a flat prior."""


class _EnsembleMember(NamedTuple):
    """A `MAPEstimate` without its curvature, which is too large to keep for every member."""

    theta: Array
    likelihood: Likelihood
    prior_precision: tuple[float, ...]
    diagnostics: dict[str, Any]
    history: dict[str, np.ndarray]


@stored("ensemble")
@dataclass(frozen=True, kw_only=True)
class DeepEnsemble(PublishedMethod, MAPBasedMethod):
    """A deep ensemble. The training settings apply to each member.

    Attributes:
        preset: "default", or "paper": five members, none anchored, no `evidence_tuning`, 40 epochs
            with batches of 100, and on a table the heteroscedastic likelihood in place of "auto".
        members: The number of networks. Default None: 6.
        anchored: The number of anchored members, less than `members`. Default None: a third.
        evidence_tuning: Whether the marginal likelihood tunes the prior and the noise. Otherwise
            the noise is trained with the weights. Default None: True.
        vary_prior: Whether members train with 1 to ¼ times a tuned prior precision, if the noise
            does not depend on the input. Default None: True.
        epochs: The number of epochs. Default None: derived from the row count and the network.
        batch_size: The rows per step. Default None: 32, rising to 256 with the row count.
        learning_rate: Adam's peak rate. Default None: 0.01, less for wide or pretrained networks.
        prior_precision: The prior precision of every weight. Default None: tuned for each layer,
            or 0 without `evidence_tuning`.
        prior_std: The prior std of every weight, in place of `prior_precision`. Default None.
        max_memory: The memory limit of the curvature, in GiB. Default 4.
    """

    name = "ensemble"
    title = "independently trained networks"
    reinitializes_weights = True
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {"members": 6, "evidence_tuning": True, "vary_prior": True},
        "paper": {
            "members": 5,
            "anchored": 0,
            "evidence_tuning": False,
            "vary_prior": False,
            "epochs": 40,
            "batch_size": 100,
        },
    }

    members: int | None = None
    anchored: int | None = None
    evidence_tuning: bool | None = None
    vary_prior: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_counts("members")
        self.validate_switches("evidence_tuning", "vary_prior")
        count = self.anchored
        is_valid = count is None or (is_integer(count, minimum=0) and count < self._member_count)
        self.validate_setting("anchored", is_valid, "an integer from 0 to members - 1")

    @property
    def _member_count(self) -> int:
        return self.members or cast(int, self.presets[self.preset]["members"])

    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> Samples:
        settings, count = self.resolve_preset(), self._member_count
        check_limit("model bytes", 4 * count * network.weight_count, "the ensemble")
        map_count = count - (count // 3 if settings.anchored is None else settings.anchored)
        # Input-dependent noise overfits unless it is trained with the full prior precision.
        varies_prior = settings.vary_prior and not likelihood.has_input_dependent_noise
        decay_factors = np.geomspace(1, MIN_DECAY_FACTOR if varies_prior else 1, map_count).tolist()
        rngs = rng.spawn(count)
        members = parallel_map(
            lambda i: settings._train_member(network, likelihood, data, decay_factors[i], rngs[i]),
            range(map_count),
        )
        anchored = parallel_map(
            lambda rng: settings._train_anchored(network, members[0], data, rng), rngs[map_count:]
        )
        # The minimum of input-dependent noise differs slightly between members; use the largest.
        likelihood = max((m.likelihood for m in members), key=lambda x: x.min_noise_std)
        thetas = get_namespace(members[0].theta).stack([m.theta for m in members + anchored])
        diagnostics = {"members": [m.diagnostics for m in members], "anchored": len(anchored)}
        history = _average_losses([m.history for m in members + anchored])
        return Samples(network, likelihood, thetas, diagnostics=diagnostics, history=history)

    @property
    def default_likelihood(self) -> str:
        return "heteroscedastic" if self.preset == "paper" else "auto"

    def _train_member(
        self,
        network: Network,
        likelihood: Likelihood,
        data: Data,
        decay_factor: float,
        rng: np.random.Generator,
    ) -> _EnsembleMember:
        """Train an unanchored member. `decay_factor` multiplies a tuned prior precision."""
        options = {"decay_factor": decay_factor, "effort": MEMBER_EFFORT}
        if self.evidence_tuning:
            mode = self._find_mode(network, likelihood, data, rng, **options)
            return _EnsembleMember(
                mode.theta, mode.likelihood, mode.precision.prior, mode.diagnostics, mode.history
            )
        trainer = FixedPriorTrainer(network, likelihood, data, rng, self._build_config(**options))
        theta = initialize_theta(network, likelihood, rng, reinitialize=True)
        history = trainer.train_theta(theta, self.fixed_prior_precision or 0.0)
        precisions = (self.fixed_prior_precision or DEFAULT_ANCHOR_PRECISION,) * len(network.blocks)
        return _EnsembleMember(theta, likelihood, precisions, {}, history)

    def _train_anchored(
        self, network: Network, reference: _EnsembleMember, data: Data, rng: np.random.Generator
    ) -> _EnsembleMember:
        """Train an anchored member with the noise and the prior precisions of `reference`."""
        config = self._build_config(effort=ANCHORED_MEMBER_EFFORT)
        trainer = FixedPriorTrainer(network, reference.likelihood, data, rng, config)
        block_sizes = [block.row_count * block.column_count for block in network.blocks]
        precision = np.repeat(reference.prior_precision, block_sizes)
        anchor, weight_count = np.zeros(len(reference.theta)), network.weight_count
        anchor[:weight_count] = rng.standard_normal(weight_count) / np.sqrt(precision)
        theta = initialize_theta(network, reference.likelihood, rng, reinitialize=True)
        theta[weight_count:] = reference.theta[weight_count:]
        precision, anchor = network.asarray(precision), network.asarray(anchor)
        history = trainer.train_theta(theta, precision, anchor, freeze_noise=True)
        return reference._replace(theta=theta, diagnostics={}, history=history)


def _average_losses(histories: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return the mean loss at the first member's epochs, with every run rescaled to its length."""
    epochs = histories[0]["epoch"]
    losses = [
        np.interp(epochs / epochs[-1], history["epoch"] / history["epoch"][-1], history["loss"])
        for history in histories
    ]
    return {"epoch": epochs, "loss": np.mean(losses, axis=0)}
