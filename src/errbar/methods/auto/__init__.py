"""The default method: a mixture of posteriors of different architectures, weighted by stacking.

`recipe` lists the architectures, and `chains` runs Langevin chains on them. `horseshoe` and
`random_features` add members with closed-form posteriors. `stacking` weighs all members on held-out
rows, and `pooling` collects their samples.
"""

from dataclasses import dataclass

import numpy as np

from errbar.core.data import ArrayData, Data
from errbar.core.network import Network
from errbar.core.posterior import Posterior
from errbar.likelihoods.base import Likelihood
from errbar.methods.auto.censored_rows import complete_rows
from errbar.methods.auto.chains import FeatureSet, run_chain_members
from errbar.methods.auto.closed_form import ClosedFormMember
from errbar.methods.auto.horseshoe import HorseshoeMember
from errbar.methods.auto.pooling import pool_members
from errbar.methods.auto.random_features import MAX_INPUT_COUNT, MAX_ROW_COUNT, RandomFeatureMember
from errbar.methods.auto.recipe import (
    MIN_PROCESS_EFFORT,
    choose_sample_count,
    choose_state_count,
    has_explicit_architecture,
    plan_chains,
    split_folds,
)
from errbar.methods.base import Method, ModelConfig
from errbar.methods.mcmc.langevin import Langevin
from errbar.serialization.registry import stored
from errbar.utils.blas import limit_blas_threads


@stored("auto")
@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """Selects the network, the input encoding, the likelihood and the run length from the data.

    Attributes:
        effort: Multiplies the fit time. Default 1.
        epochs: The epochs per chain. Default None: derived from `effort`, the rows and the network.
    """

    name = "auto"
    title = "network, likelihood and run length chosen from the data"
    selects_architecture = True

    effort: float = 1.0
    epochs: int | None = None

    def __post_init__(self) -> None:
        self.validate_positive("effort")
        self.validate_counts("epochs")

    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> Posterior:
        """Run `Langevin` on the given `network`, with 4 × `effort` chains."""
        chains = max(round(4 * self.effort), 1)
        return Langevin(chains=chains, epochs=self.epochs).fit(network, likelihood, data, rng)

    def fit_table(
        self, rows: ArrayData, config: ModelConfig, rng: np.random.Generator
    ) -> Posterior:
        import scipy.linalg  # noqa: F401  # Loads scipy's BLAS, so that the limit applies to it.

        likelihood = config.build_likelihood(rows)
        specs = plan_chains(rows.row_count, rows.x.shape[1], self.effort, likelihood, config)
        folds = split_folds(rows.row_count, specs, self.effort, rng) if self.epochs is None else []
        sample_count = choose_sample_count(rows.row_count)
        with limit_blas_threads():
            features = FeatureSet.fit(rows, likelihood, specs, folds, rng)
            settings = self.effort, self.epochs, sample_count
            chains = run_chain_members(specs, features, likelihood, *settings, rng)
            closed_forms = []
            if folds and likelihood.standardizes_targets and not has_explicit_architecture(config):
                closed_forms = _fit_closed_form_members(rows, likelihood, folds, self.effort, rng)
            return pool_members(chains, closed_forms, features, likelihood, sample_count, rng)


def _fit_closed_form_members(
    rows: ArrayData,
    likelihood: Likelihood,
    folds: list[np.ndarray],
    effort: float,
    rng: np.random.Generator,
) -> list[ClosedFormMember]:
    validation_rows, state_count = np.concatenate(folds), choose_state_count(effort)

    def fit_member(cls: type[HorseshoeMember | RandomFeatureMember]) -> ClosedFormMember:
        exact, censoring = rows, None
        if not likelihood.has_identity_link:
            exact, censoring = complete_rows(rows, validation_rows, cls is HorseshoeMember, rng)
        return cls.fit(exact, likelihood, validation_rows, state_count, rng, censoring)

    members = [fit_member(HorseshoeMember)]
    is_small = rows.row_count <= MAX_ROW_COUNT and rows.x.shape[1] <= MAX_INPUT_COUNT
    if is_small and effort >= MIN_PROCESS_EFFORT:
        members.append(fit_member(RandomFeatureMember))
    return members
