"""SIMD kernels for the distribution functions of mixtures with hundreds of components.

A Gaussian or Student's t tail probability is the density times the Mills ratio, which is smooth and
slowly varying. The ratio is evaluated as a polynomial in a bounded variable. That preserves
relative accuracy in the far tails and, unlike `erf` or the incomplete beta function, vectorizes.
"""

import math
from typing import NamedTuple

import numpy as np

from errbar.jit.cache import jitable, jitable_view, kernel
from errbar.jit.simd.fusion import fused
from errbar.jit.simd.vector import evaluate_polynomial
from errbar.utils.arrays import Array, get_namespace

COEFFICIENT_COUNT = 22
MAPPING_SCALE = 3.0
MAX_GAUSSIAN_Z = 35.0
"""Beyond this |z| a Gaussian density is treated as 0, just before it would underflow."""
MAX_EXCESS_Z = 5.5
"""Beyond this |z|, E|z + N(0, 1)| equals |z| in float32."""
MAX_NODE_COUNT = 4096
COMPONENTS_PER_NODE = 10
"""The closed form of E|X − X′| costs as much as one quadrature node per this many components."""


class MixtureData(NamedTuple):
    """The arrays of `Mixtures`, with one mixture for each row and target.

    Attributes:
        location: Shape (mixtures, components).
        scale: As `location`; a shorter first axis repeats cyclically.
        weight: As `scale`.
        student_table: Shape (targets, 2 + COEFFICIENT_COUNT, components): ν, the density at 0 and
            the tail coefficients. Empty for Gaussian components.
        scratch: Temporary storage, (2, components).
    """

    location: np.ndarray
    scale: np.ndarray
    weight: np.ndarray
    student_table: np.ndarray
    scratch: np.ndarray


def compute_tail_coefficients(degrees: np.ndarray) -> np.ndarray:
    """Return the Mills ratio's polynomial (coefficients, len(degrees)) for Student's t."""
    nodes = np.cos(np.pi * (np.arange(COEFFICIENT_COUNT) + 0.5) / COEFFICIENT_COUNT)
    z = (MAPPING_SCALE * (1 - nodes) / (1 + nodes))[:, None, None]
    # The Mills ratio is ∫ f(z + s) / f(z) ds, computed by double-exponential quadrature.
    nu, steps = degrees[:, None], np.arange(-60, 61) / 16
    abscissas = np.exp(np.pi / 2 * np.sinh(steps)) / (1 + z)
    s = abscissas * (1 + z * z / nu)
    ratios = np.exp(-0.5 * (nu + 1) * np.log1p(s * (s + 2 * z) / (nu + z * z)))
    mills = np.sum(ratios * abscissas * np.cosh(steps), axis=-1) * np.pi / 32
    return np.linalg.solve(np.vander(nodes, increasing=True), mills * (MAPPING_SCALE + z[..., 0]))


GAUSSIAN_COEFFICIENTS = compute_tail_coefficients(np.array([1e30]))[:, 0].tolist()


def _fit_excess_coefficients() -> list[float]:
    """Return the polynomial p with p(z)⁴ ≈ E|z + N(0, 1)| − z on [0, `MAX_EXCESS_Z`]."""
    z = np.linspace(0, MAX_EXCESS_Z, 64)
    tails = np.array([math.erfc(value / math.sqrt(2)) for value in z])
    root = (math.sqrt(2 / math.pi) * np.exp(-0.5 * z * z) - z * tails) ** 0.25
    # The weights root³ convert errors of the root to errors of its fourth power.
    design = np.vander(z / MAX_EXCESS_Z, 10, increasing=True) * root[:, None] ** 3
    return (np.linalg.lstsq(design, root**4)[0] / MAX_EXCESS_Z ** np.arange(10)).tolist()


_EXCESS_COEFFICIENTS = _fit_excess_coefficients()


def _map_to_interval(z: Array) -> Array:
    """Map |z| from [0, ∞) to (−1, 1], the domain of the tail polynomial."""
    return 2 * MAPPING_SCALE / (MAPPING_SCALE + abs(z)) - 1


def _compute_cdf(z: Array, density: Array, series: Array) -> Array:
    """Return the CDF at `z`, given the `density` and the tail polynomial's value, `series`."""
    tail = density * series * (_map_to_interval(z) + 1) * (0.5 / MAPPING_SCALE)
    return get_namespace(z).where(z < 0, tail, 1 - tail)


def _evaluate_normal(z: Array) -> tuple[Array, Array]:
    """Return Φ(z) and φ(z)."""
    xp = get_namespace(z)
    density = xp.exp(-0.5 * z * z) * (2 * math.pi) ** -0.5
    density = xp.where(abs(z) < MAX_GAUSSIAN_Z, density, 0.0)
    # Separate even and odd terms halve the chain of dependent instructions.
    variable = _map_to_interval(z)
    even, odd = (
        evaluate_polynomial(variable * variable, GAUSSIAN_COEFFICIENTS[i::2]) for i in range(2)
    )
    return _compute_cdf(z, density, even + variable * odd), density


@fused(interleave=2)
def _sum_gaussians(
    location: Array, scale: Array, weight: Array, x: Array, sign: Array
) -> tuple[Array, ...]:
    inverse = 1 / scale
    z = sign * (x - location) * inverse
    cdf, density = _evaluate_normal(z)
    distance = scale * (z * (2 * cdf - 1) + 2 * density)
    density = weight * density * inverse
    return weight * cdf, density, -density * z * inverse, weight * distance


@fused(writes=2)
def _start_horner(location: Array, scale: Array, leading: Array, x: Array) -> tuple[Array, Array]:
    return _map_to_interval((x - location) / scale), leading


@fused(updates=1)
def _apply_horner_step(series: Array, variable: Array, term: Array) -> Array:
    return series * variable + term


@fused()
def _sum_student_t(
    location: Array,
    scale: Array,
    weight: Array,
    nu: Array,
    mode_density: Array,
    series: Array,
    x: Array,
    sign: Array,
) -> tuple[Array, ...]:
    xp = get_namespace(location)
    z = sign * (x - location) / scale
    base = 1 + z * z / nu
    power = mode_density * xp.exp(0.5 * (1 - nu) * xp.log(base))
    cdf = _compute_cdf(z, power, series)
    distance = scale * (z * (2 * cdf - 1) + 2 * power * nu / (nu - 1))
    density = weight * power / (base * scale)
    return weight * cdf, density, -density * z * (nu + 1) / (nu * base * scale), weight * distance


@fused(updates=1, interleave=4)
def _exponentiate(log_weight: Array, factor: Array) -> Array:
    return factor * get_namespace(log_weight).exp(log_weight)


@kernel
def _exponentiate_in_place(values: np.ndarray, factor: float) -> None:
    _exponentiate(values, factor)


def compute_weights(log_weight: np.ndarray, factor: float) -> np.ndarray:
    """Return factor·exp(log_weight). numpy vectorizes a float64 `exp` only with AVX-512."""
    if type(log_weight) is not np.ndarray:
        return factor * np.exp(log_weight)
    weight = np.array(log_weight, float, order="K")
    _exponentiate_in_place(weight.ravel("K"), factor)
    return weight


@fused()
def _sum_products(first: Array, second: Array) -> Array:
    return first * second


@fused()
def _sum_spreads(location: Array, scale: Array, weight: Array, mean: Array) -> tuple[Array, Array]:
    """Sum the variance of Gaussian components, and a bound on the density's second derivative."""
    deviation, variance = location - mean, scale * scale
    return weight * (deviation * deviation + variance), weight / (variance * scale)


@fused()
def _sum_excess_variances(scale: Array, weight: Array, nu: Array) -> Array:
    """Sum the variance by which Student's t components exceed Gaussian ones."""
    return weight * scale * scale * 2 / (nu - 2)


@fused(interleave=2)
def _sum_pair_distances(
    location: Array, variance: Array, weight: Array, other_location: Array, other_variance: Array
) -> Array:
    """Sum E|X − X′| over pairs of Gaussians, to float32 accuracy."""
    xp = get_namespace(location)
    distance, scale = abs(location - other_location), xp.sqrt(variance + other_variance)
    root = evaluate_polynomial(xp.minimum(distance / scale, MAX_EXCESS_Z), _EXCESS_COEFFICIENTS)
    square = root * root
    return weight * (distance + scale * square * square)


@jitable_view
def _get_components(packed: MixtureData, index: int) -> tuple[np.ndarray, ...]:
    """Return the locations, scales and weights of the mixture at `index`."""
    scale, weight = packed.scale, packed.weight
    return packed.location[index], scale[index % len(scale)], weight[index % len(weight)]


@jitable
def _compute_moments(packed: MixtureData, index: int) -> tuple[float, float, float]:
    """Return the mean, the standard deviation and Σ weight / scale³ of the mixture at `index`."""
    location, scale, weight = _get_components(packed, index)
    mean = _sum_products(location, weight)
    variance, max_curvature = _sum_spreads(location, scale, weight, mean)
    if len(packed.student_table) > 0:
        nu = packed.student_table[index % len(packed.student_table)][0]
        variance += _sum_excess_variances(scale, weight, nu)
    return mean, math.sqrt(variance), max_curvature


@jitable
def _evaluate_at(packed: MixtureData, index: int, x: float, sign: float) -> tuple[float, ...]:
    """Return P(sign·X ≤ sign·x), its two derivatives in sign·x, and E|X − x| at `index`."""
    location, scale, weight = _get_components(packed, index)
    if len(packed.student_table) == 0:
        return _sum_gaussians(location, scale, weight, x, sign)
    table = packed.student_table[index % len(packed.student_table)]
    variable, series = packed.scratch[0], packed.scratch[1]
    _start_horner(variable, series, location, scale, table[COEFFICIENT_COUNT + 1], x)
    for term in range(COEFFICIENT_COUNT, 1, -1):
        _apply_horner_step(series, variable, table[term])
    return _sum_student_t(location, scale, weight, table[0], table[1], series, x, sign)


@kernel
def write_evaluations(packed: MixtureData, x: np.ndarray, sign: float, out: np.ndarray) -> None:
    """Write P(sign·X ≤ sign·x) and E|X − x| at `x` (points, mixtures) to `out` (2, *x.shape)."""
    for index in range(x.shape[1]):
        for point in range(len(x)):
            cdf, _, _, distance = _evaluate_at(packed, index, x[point, index], sign)
            out[0, point, index], out[1, point, index] = cdf, distance


@jitable
def _solve_tail(packed: MixtureData, index: int, tail: float, sign: float) -> float:
    """Return the x at which P(sign·X ≤ sign·x) = `tail`, in (0, ½], for the mixture at `index`.

    Halley's method on the log-probability solves for u = sign·(x − mean) / std. It falls back on
    bisection, within a bracket from Cantelli's inequality.
    """
    mean, std, max_curvature = _compute_moments(packed, index)
    low, high, last_step = -1.001 / math.sqrt(tail), 1.001, math.inf
    root = math.sqrt(-2 * math.log(tail))  # The normal quantile (Abramowitz and Stegun, 26.2.22).
    u = (2.30753 + 0.27061 * root) / (1 + (0.99229 + 0.04481 * root) * root) - root
    for _ in range(1000):
        cdf, density, slope, _ = _evaluate_at(packed, index, mean + sign * std * u, sign)
        residual = math.log(cdf / tail)
        if residual == 0 or not high - low > 1e-15 * (1 + abs(u)):
            break
        low, high = (low, u) if residual > 0 else (u, high)
        step = residual * cdf / (density * std)
        correction = 0.5 * residual * (slope / density * cdf / density - 1)
        if abs(correction) < 0.5:
            step /= 1 - correction
        # The error in probability after this step is about `cubic_term` / 15 at most.
        cubic_term = abs(step * std) ** 3 * max_curvature
        tolerance = 5e-4 if cubic_term < 1e-8 else 1e-5
        if abs(residual) < tolerance and abs(step) < tolerance:
            u -= step
            break
        if not (low < u - step < high and abs(step) < 0.7 * last_step):
            step = u - math.sinh(0.5 * (math.asinh(low) + math.asinh(high)))
        u -= step
        last_step = abs(step)
    return mean + sign * std * u


@kernel
def write_quantiles(packed: MixtureData, probabilities: np.ndarray, out: np.ndarray) -> None:
    """Write each mixture's quantile at its entry of `probabilities` to `out`, (mixtures,)."""
    for index in range(len(out)):
        sign = 1.0 if probabilities[index] <= 0.5 else -1.0
        tail = probabilities[index] if sign > 0 else 1 - probabilities[index]
        out[index] = _solve_tail(packed, index, tail, sign) if tail > 0 else -sign * math.inf


@jitable
def _sum_component_pairs(
    packed: MixtureData, index: int, mean: float, std: float, scratch: np.ndarray
) -> float:
    """Return ½ E|X − X′| in closed form: the difference of Gaussian components is Gaussian."""
    location, scale, weight = _get_components(packed, index)
    centered, variance, short_weight = scratch[0], scratch[1], scratch[2]
    for k in range(len(location)):
        centered[k], short_weight[k] = (location[k] - mean) / std, weight[k]
        variance[k] = (scale[k] / std) ** 2 + 1e-30
    total = 0.0
    for k in range(len(location)):
        pair_sum = _sum_pair_distances(
            centered[:k], variance, short_weight, centered[k], variance[k]
        )
        total += weight[k] * (std * pair_sum + weight[k] * scale[k] / math.sqrt(math.pi))
    return total


@jitable
def _compute_support_radius(packed: MixtureData, index: int, mean: float) -> float:
    """Return the distance from `mean` beyond which `write_half_mean_differences` neglects x."""
    location, scale, _ = _get_components(packed, index)
    radius, tables = 0.0, packed.student_table
    for k in range(len(location)):
        max_z = 6.5
        if len(tables) > 0:
            max_z += 10 ** (9 / (tables[index % len(tables), 0, k] - 1))
        radius = max(radius, abs(location[k] - mean) + max_z * scale[k])
    return radius


@kernel
def write_half_mean_differences(packed: MixtureData, scratch: np.ndarray, out: np.ndarray) -> None:
    """Write ∫ F(1 − F) dx, which is ½ E|X − X′|, to `out` (mixtures,).

    The trapezoid rule on x = mean + std·sinh(u) halves its step until convergence. The closed form
    is used where it exists and is cheaper. The float32 `scratch` has the shape (3, components).
    """
    for index in range(len(out)):
        mean, std, _ = _compute_moments(packed, index)
        has_closed_form = len(packed.student_table) == 0
        max_nodes = packed.location.shape[1] // COMPONENTS_PER_NODE
        max_nodes = max_nodes if has_closed_form else MAX_NODE_COUNT
        bound = math.asinh(_compute_support_radius(packed, index, mean) / std)
        nodes, total, mass, estimate, converged = 16, 0.0, 0.0, 0.0, False
        while max(nodes, 48) <= max_nodes and not converged:
            width = 2 * bound / nodes
            for node in range(1, nodes, 1 if nodes == 16 else 2):
                sinh_u = math.sinh(node * width - bound)
                offset, sign = std * sinh_u, -1.0 if sinh_u > 0 else 1.0
                tail, density, _, _ = _evaluate_at(packed, index, mean + offset, sign)
                if tail > 0:
                    derivative = std * math.sqrt(1 + sinh_u * sinh_u)
                    total += tail * (1 - tail) * derivative
                    mass += density * derivative
            # Estimates can agree by chance; the density's integral detects a missed component.
            resolved = abs(mass * width - 1) < (1e-6 if has_closed_form else 1e-4)
            converged = resolved and abs(total * width / estimate - 1) < 1e-4
            estimate, nodes = total * width, 2 * nodes
        if has_closed_form and not converged:
            estimate = _sum_component_pairs(packed, index, mean, std, scratch)
        out[index] = estimate
