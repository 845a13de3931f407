"""Two corrections of the Laplace approximation, both calibrated on training inputs.

*Temperature.* A confident classifier's log-likelihood is flat at the mode and steep further out, so
the Gaussian covers weights that the data exclude. Its covariance is scaled down until the quadratic
approximation matches the loss of its own samples. With shared weights, Kronecker factors overcount
the effective parameters and so loosen that criterion; the loss itself is then limited too.

*Damping.* Directions in the null space of the Jacobian still change the nonlinear network, so
sampled networks underfit. They are sampled with a larger prior precision, chosen so that their
output std matches the linearized model's. Directions that the data determine keep their variance.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.curvature.linalg import to_float64
from errbar.methods.laplace.links import ProbitLink
from errbar.methods.laplace.posterior import LaplacePosterior
from errbar.methods.laplace.probe import Probe
from errbar.utils.arrays import Array, get_namespace

MAX_SAMPLE_COUNT = 48
MULTIPLICATION_BUDGET = 2**27
"""The approximate cost limit of evaluating one damping value."""
LOG_STD_TOLERANCE = 0.1
MAX_EXCESS_LOSS = 0.035
"""The limit on the samples' loss above the quadratic approximation, as a fraction of γ/2."""
MAX_SAMPLED_LOSS = 0.25
"""The limit on a sample's KL divergence from the mode per observation, in a sampled prediction."""
MIN_PROBE_ROW_COUNT, MAX_PROBE_ROW_COUNT = 32, 128
"""The rows of an expensive network's probe; between the two, a sixteenth of all rows."""
DIFFERENCE_SAMPLE_COUNT = 32
DIFFERENCE_STEP = 0.02
MIN_LOGIT = -1e4
"""Replaces the logit of −∞ with which a module excludes a class."""
TEMPERATURES = 0.5 ** np.arange(0, 30.5, 0.5)
COARSE_STEP = 4
MAX_FLOAT64_SIZE = 2**22
"""More sampled logits than this imply many classes, whose loss is large enough for float32."""

LogStdRatio = Callable[[Array], float]
"""Maps the outputs of sampled networks to log(their std / the linearized model's std)."""


def apply_corrections(
    posterior: LaplacePosterior, data: Data, rng: np.random.Generator, *, temper: bool, damp: bool
) -> LaplacePosterior:
    """Return `posterior` with a temperature if `temper` and damping if `damp`, fitted on `data`."""
    if damp or (temper and posterior.likelihood.has_logit_outputs):
        posterior = _fit_corrections(posterior, data, rng, temper, damp)
    diagnostics = {"temperature": posterior.temperature, "draw_damping": posterior.damping}
    return replace(posterior, diagnostics=posterior.diagnostics | diagnostics)


def _fit_corrections(
    posterior: LaplacePosterior, data: Data, rng: np.random.Generator, temper: bool, damp: bool
) -> LaplacePosterior:
    network, likelihood = posterior.network, posterior.likelihood
    forward_count = MULTIPLICATION_BUDGET // (
        network.multiplications_per_row + likelihood.output_count**2
    )
    max_rows = MIN_PROBE_ROW_COUNT if posterior.jvp_seed is None else MAX_PROBE_ROW_COUNT
    min_rows = min(max(data.row_count // 16, MIN_PROBE_ROW_COUNT), max_rows)
    probe = Probe.from_data(
        network, data, likelihood.output_count, max(forward_count // 8, min_rows), rng
    )
    sample_count = min(max(forward_count // probe.row_count // 2, 3), MAX_SAMPLE_COUNT)
    is_damped = damp and not (len(network.blocks) == 1 and network.blocks[0].is_output)
    if likelihood.has_logit_outputs and (temper or is_damped):
        posterior, log_std_ratio = _fit_temperature(posterior, probe, temper, rng)
    elif is_damped:
        log_std_ratio = _build_regression_ratio(posterior, probe)
    if not is_damped or (len(posterior.precision.prior) == 1 and _is_linear(posterior, probe, rng)):
        return replace(posterior, damping=1.0)
    damping = _fit_damping(posterior, probe, log_std_ratio, sample_count, rng)
    return replace(posterior, damping=damping)


def _build_regression_ratio(posterior: LaplacePosterior, probe: Probe) -> LogStdRatio:
    count, xp = posterior.likelihood.target_count, get_namespace(posterior.theta)
    compute_moments = partial(posterior.linearized_network.compute_output_moments, joint=False)
    mean, variance = probe.evaluate(lambda x: xp.stack(compute_moments(x)))[..., :count]

    def compute_ratio(outputs: Array) -> float:
        squares = xp.mean((outputs[..., :count] - mean) ** 2, axis=0)
        return _compute_mean(posterior.network, xp.log((squares + 1e-30) / (variance + 1e-30))) / 2

    return compute_ratio


def _fit_temperature(
    posterior: LaplacePosterior, probe: Probe, temper: bool, rng: np.random.Generator
) -> tuple[LaplacePosterior, LogStdRatio]:
    """Return the classifier `posterior`, tempered if `temper`, and a KL-based `LogStdRatio`."""
    network, likelihood = posterior.network, posterior.likelihood
    xp = get_namespace(posterior.theta)
    if isinstance(posterior.link, ProbitLink):
        values = _sample_linearized_outputs(posterior, probe, rng)
    else:
        unscaled = replace(posterior, logit_scale=1.0)
        values = probe.evaluate(lambda x: unscaled.compute_outputs(x).values)
    values = xp.clip(values, min=MIN_LOGIT)
    values = to_float64(values) if math.prod(values.shape) <= MAX_FLOAT64_SIZE else values
    logits = xp.mean(values, axis=0)  # The samples are antithetic, so this is the mode's output.
    offsets, probs = values - logits, likelihood.compute_mean(logits)
    log_normalizer = likelihood.compute_log_normalizer(logits)
    del values

    def compute_loss(offsets: Array) -> float:
        """Return the mean KL(p(`logits`) ‖ p(`logits` + `offsets`))."""
        increase = likelihood.compute_log_normalizer(logits + offsets) - log_normalizer
        divergences = xp.sum(increase, axis=-1) - xp.sum(probs * offsets, axis=-1)
        return max(_compute_mean(network, divergences), 1e-12)

    quadratic_forms = xp.sum(offsets * likelihood.backpropagate_mean(logits, offsets), axis=-1)
    quadratic_loss = _compute_mean(network, quadratic_forms) / 2
    expected_loss = posterior.diagnostics["effective_parameters"] / (2 * posterior.row_count)

    def compute_excess_ratio(temperature: float) -> float:
        loss = compute_loss(math.sqrt(temperature) * offsets)
        ratio = (loss - temperature * quadratic_loss) / (MAX_EXCESS_LOSS * expected_loss + 1e-300)
        return max(ratio, 1e-12 if posterior.jvp_seed is None else loss / MAX_SAMPLED_LOSS)

    temperature = _solve_temperature(compute_excess_ratio) if temper else 1.0
    loss = compute_loss(math.sqrt(temperature) * offsets)
    posterior = posterior.with_temperature(temperature)
    return (
        posterior,
        lambda outputs: math.log(compute_loss(xp.clip(outputs, min=MIN_LOGIT) - logits) / loss) / 2,
    )


def _solve_temperature(compute_ratio: Callable[[float], float]) -> float:
    """Return the highest temperature up to 1 at which `compute_ratio` is at most 1."""
    log_temperatures = np.log(TEMPERATURES)

    @cache
    def compute_log_ratio(index: int) -> float:
        return math.log(compute_ratio(float(TEMPERATURES[index])))

    def find_first_valid(indices: range) -> int:
        return next((index for index in indices if compute_log_ratio(index) <= 0), indices[-1])

    coarse = find_first_valid(range(0, len(TEMPERATURES), COARSE_STEP))
    if coarse == 0:
        return 1.0
    index = find_first_valid(range(coarse - COARSE_STEP + 1, coarse + 1))
    # Interpolation between two grid points keeps the result continuous in the network.
    neighbors = [index, index - 1]
    return math.exp(
        np.interp(0, list(map(compute_log_ratio, neighbors)), log_temperatures[neighbors])
    )


def _sample_linearized_outputs(
    posterior: LaplacePosterior, probe: Probe, rng: np.random.Generator
) -> Array:
    """Return f ± J·(θ − mode) for weight samples θ, by central differences.

    Unlike the probit link's samples, these have the covariance between the outputs.
    """
    samples = replace(posterior, damping=1.0).draw_samples(DIFFERENCE_SAMPLE_COUNT, rng)
    steps = DIFFERENCE_STEP * (samples.thetas - posterior.theta)
    above, mean, below = (
        probe.evaluate(partial(posterior.network.compute_outputs, posterior.theta + step))
        for step in (steps, 0 * steps[:1], -steps)
    )
    offsets = (above - below) / (2 * DIFFERENCE_STEP)
    return mean + get_namespace(offsets).concat([offsets, -offsets])


def _is_linear(posterior: LaplacePosterior, probe: Probe, rng: np.random.Generator) -> bool:
    """Return whether the outputs are linear in the sampled weights, as for a last layer."""
    network, mode, theta = (
        posterior.network,
        posterior.theta,
        posterior.draw_samples(1, rng).thetas[0],
    )
    plus, center, minus = probe.evaluate(
        partial(network.compute_outputs, get_namespace(mode).stack([theta, mode, 2 * mode - theta]))
    )
    second_difference = _compute_mean(network, abs(plus + minus - 2 * center))
    return second_difference <= 0.01 * _compute_mean(network, abs(plus - minus))


def _fit_damping(
    posterior: LaplacePosterior,
    probe: Probe,
    ratio: LogStdRatio,
    count: int,
    rng: np.random.Generator,
) -> float:
    """Solve `ratio` = 0 by secant steps on log damping, reusing `count` normal samples."""
    normal_chunks = list(posterior.iter_normal_chunks(count, rng))

    def compute_error(log_damping: float) -> float:
        damped = replace(posterior, damping=math.exp(log_damping))
        thetas = damped.build_samples(normal_chunks, count).thetas
        return ratio(probe.evaluate(partial(posterior.network.compute_outputs, thetas)))

    log_damping, error, slope = 0.0, compute_error(0.0), 0.8
    for _ in range(12):
        if abs(error) < LOG_STD_TOLERANCE or (log_damping == 0 and error < 2 * LOG_STD_TOLERANCE):
            break
        step = min(max(error / slope, -log_damping), 8.0) if math.isfinite(error) else 8.0
        log_damping, previous = log_damping + step, error
        error = compute_error(log_damping)
        slope = max((previous - error) / step, 0.25) if math.isfinite(previous - error) else 0.8
    return math.exp(log_damping)


def _compute_mean(network: Network, values: Array) -> float:
    """Return the mean of `values` over all ranks of a distributed fit."""
    xp = get_namespace(values)
    total, count = network.sum_over_ranks(xp.stack([xp.sum(values), xp.sum(xp.ones_like(values))]))
    return float(total / count)
