"""The Adam update rule (Kingma and Ba, 2015) and its learning rate, for both backends."""

import math

from errbar.jit.cache import jitable
from errbar.utils.arrays import Array, get_namespace

FIRST_MOMENT_DECAY = 0.9
SECOND_MOMENT_DECAY = 0.999


def apply_adam_step(
    value: Array, first_moment: Array, second_moment: Array, gradient: Array, rate: Array
) -> tuple[Array, Array, Array]:
    """Return `value` and the two moments after one maximizing step. Call it in a fused rule."""
    first_moment = FIRST_MOMENT_DECAY * first_moment + (1 - FIRST_MOMENT_DECAY) * gradient
    second_moment = (
        SECOND_MOMENT_DECAY * second_moment + (1 - SECOND_MOMENT_DECAY) * gradient * gradient
    )
    step = rate * first_moment / (get_namespace(second_moment).sqrt(second_moment) + 1e-8)
    return value + step, first_moment, second_moment


@jitable
def compute_adam_rate(peak_rate: float, step: int, step_count: int) -> float:
    """Return the rate at the 0-based `step`: a cosine decay from `peak_rate`, bias-corrected."""
    rate = peak_rate * 0.5 * (1 + math.cos(math.pi * step / step_count))
    if step > 20_000:  # The bias correction is 1 to within 1e-9.
        return rate
    count = step + 1.0
    return rate * math.sqrt(1 - SECOND_MOMENT_DECAY**count) / (1 - FIRST_MOMENT_DECAY**count)
