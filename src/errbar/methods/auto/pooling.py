"""Assembly of the mixed posterior from its members."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from errbar.backends.mixed.network import MixedNetwork
from errbar.core.posterior import Samples
from errbar.likelihoods.base import Likelihood
from errbar.methods.auto.chains import ChainMember, FeatureSet
from errbar.methods.auto.closed_form import ClosedFormMember
from errbar.methods.auto.stacking import Recalibration, allocate_samples, stack_members
from errbar.methods.mcmc.history import build_history
from errbar.methods.mcmc.shrinkage import ShrunkSamples
from errbar.methods.mcmc.smoothing import SmoothedSamples
from errbar.training.schedules import limit_sample_count

MAX_CLASSIFIER_SAMPLE_COUNT = 48


def pool_members(
    chains: Sequence[ChainMember],
    closed_forms: Sequence[ClosedFormMember],
    features: FeatureSet,
    likelihood: Likelihood,
    sample_count: int,
    rng: np.random.Generator,
) -> Samples:
    """Return about `sample_count` samples of the members, in proportion to their weights."""
    members: list[ChainMember | ClosedFormMember] = [*chains, *closed_forms]
    rows, weights = features.rows, np.full(len(members), 1 / len(members))
    recalibration = Recalibration()
    if features.folds:
        weights, recalibration = stack_members(
            [member.held_out for member in chains],
            [member.log_densities for member in closed_forms],
            likelihood,
            rows.weight[np.concatenate(features.folds)].astype(float),
        )
    sample_count = min(limit_sample_count(member.network, sample_count) for member in members)
    if likelihood.has_logit_outputs:  # Probabilities have no tails for further samples to resolve.
        sample_count = min(sample_count, MAX_CLASSIFIER_SAMPLE_COUNT)
    counts = allocate_samples(weights, sample_count)
    used = [(member, count) for member, count in zip(members, counts, strict=True) if count]
    stacks = [
        member.select_thetas(count, recalibration)
        if isinstance(member, ChainMember)
        else member.draw_thetas(count, rng)
        for member, count in used
    ]
    networks, columns = zip(*((member.network, member.columns) for member, _ in used), strict=True)
    network = MixedNetwork(rows.x.shape[1], features.layers, networks, columns)
    posterior = Samples(network, likelihood, network.pack_thetas(stacks))
    if likelihood.has_input_dependent_noise:
        posterior = SmoothedSamples(network, likelihood, posterior.thetas)
    elif recalibration.spread != 1:
        posterior = ShrunkSamples(network, likelihood, posterior.thetas, recalibration.spread)
    traces = [trace for member in chains for trace in member.traces]
    diagnostics = {
        "hidden": list(chains[0].network.hidden_sizes),
        "likelihood": likelihood.name,
        "members": [member.name for member in members],
        "weights": weights.tolist(),
        "recalibration": recalibration._asdict(),
        "epochs": [member.epochs for member in chains],
        "step_sizes": [trace.step_size for trace in traces],
        "restarts": sum(trace.restart_count for trace in traces),
    }
    history = build_history([trace.curve for trace in traces], rows.row_count)
    return replace(posterior, diagnostics=diagnostics, history=history)
