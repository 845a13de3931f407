"""The reference sampler of the fidelity study, and the prior that the candidates share with it."""

import math
from dataclasses import replace
from typing import Any

from scipy.optimize import brentq

from errbar.errors import ErrbarError
from errbar.evaluation.candidates import Candidate, TableCandidate
from errbar.methods.base import Method
from errbar.methods.mcmc.hmc import HMC, LinearHMC
from errbar.methods.registry import format_method_label, replace_settings, resolve_method

REFERENCE_LABEL = "reference sampler"
PRIOR_OUTPUT_STD = 2.0
"""The prior std of a network's output under the default prior; a standardized target's std is 1."""
DEFAULT_DRAW_COUNT = 1000
"""Five times that of `hmc`: the reference's Monte Carlo error adds to every distance."""


def parse_reference(reference: Any) -> HMC | None:
    """Return the sampler that the `reference` argument of `errbar.compare` names; None if False."""
    if reference is False or reference is None:
        return None
    sampler = HMC() if reference is True else reference
    sampler = resolve_method(sampler) if isinstance(sampler, str) else sampler
    if not isinstance(sampler, HMC) or isinstance(sampler, LinearHMC):
        actual = format_method_label(sampler) if isinstance(sampler, Method) else sampler
        raise ErrbarError(
            f"The sampler of `reference` must be hmc, such as 'hmc:prior_std=0.5', not {actual!r}."
        )
    return sampler


def choose_prior_std(feature_count: int, hidden_layer_sizes: tuple[int, ...]) -> float:
    """Return the weights' prior std, to two digits, at which the output's is `PRIOR_OUTPUT_STD`.

    No constant suits all architectures: with N(0, 1) the output's std is 17 for 10 standardized
    inputs and 50 hidden units, and 106 for two layers of 64. The recursion is exact for ReLU, which
    halves a unit's second moment, and approximate for other activations.
    """

    def compute_excess(prior_std: float) -> float:
        variance = prior_std**2 * (feature_count + 1)
        for size in hidden_layer_sizes:
            variance = prior_std**2 * (size * variance / 2 + 1)
        return math.sqrt(variance) - PRIOR_OUTPUT_STD

    return float(f"{brentq(compute_excess, 0, PRIOR_OUTPUT_STD):.2g}")


def create_reference(sampler: HMC, options: dict[str, Any], feature_count: int) -> TableCandidate:
    """Return `sampler` with a fixed prior, as a candidate with the `TableModel.fit` `options`."""
    if sampler.prior_std is None:
        prior_std = choose_prior_std(feature_count, options["hidden_layer_sizes"])
        sampler = replace(sampler, prior_std=prior_std)
    sampler = replace(sampler, draws=sampler.draws or DEFAULT_DRAW_COUNT)
    return TableCandidate(REFERENCE_LABEL, sampler, options)


def share_prior(candidate: Candidate, reference: TableCandidate) -> tuple[Candidate, str]:
    """Return `candidate` with the prior and likelihood of `reference`, and what still differs.

    The difference is "model" for an estimator or a method that selects its own architecture,
    "prior", "architecture", "noise", or "" if both approximate the same posterior.
    """
    if not isinstance(candidate, TableCandidate) or candidate.has_own_architecture:
        return candidate, "model"
    assert isinstance(reference.method, HMC)
    assert reference.method.prior_std is not None
    if (method := candidate.method.with_prior_std(reference.method.prior_std)) is None:
        return candidate, "prior"
    noise = reference.method.noise
    if noise is not None and hasattr(method, "noise"):
        method = replace_settings(method, {"noise": noise})
    candidate = replace(candidate, method=method, options=reference.options)
    if isinstance(method, LinearHMC) and reference.options["hidden_layer_sizes"]:
        return candidate, "architecture"
    return candidate, "" if getattr(method, "noise", None) == noise else "noise"
