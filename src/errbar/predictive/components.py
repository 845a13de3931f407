"""The interface between a likelihood and `Mixtures`."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol

from errbar.predictive.censoring import evaluate_censored_gaussian, evaluate_censored_student_t
from errbar.predictive.densities import evaluate_gaussian, evaluate_student_t
from errbar.utils.arrays import ArrayT


class Components(NamedTuple, Generic[ArrayT]):
    """Each target's mixture given one network; all broadcast to (..., rows, targets, components).

    Attributes:
        location: The components' locations.
        scale: The components' scales.
        log_weight: The log mixture weights; None (the default) for a single component.
        degrees: Student's degrees of freedom; None (the default) for Gaussian components.
    """

    location: ArrayT
    scale: ArrayT
    log_weight: ArrayT | None = None
    degrees: ArrayT | None = None


def evaluate_components(
    components: Components[ArrayT], y: ArrayT, codes: ArrayT | None = None
) -> tuple[ArrayT, ArrayT]:
    """Return each component's log-likelihood of `y`, and its derivative for the scale.

    `y` and the censoring `codes`, if any, broadcast to the components without their last axis.
    """
    location, scale, _, degrees = components
    shapes = () if degrees is None else (degrees,)
    functions: tuple[Callable[..., Any], ...] = evaluate_gaussian, evaluate_student_t
    if codes is not None:
        functions = evaluate_censored_gaussian, evaluate_censored_student_t
    observation = [array[..., None] for array in (y, codes) if array is not None]
    return functions[len(shapes)](*observation, location, scale, *shapes)[:3:2]


class ComponentModel(Protocol):
    """A likelihood that describes each target by `Components`."""

    @property
    def target_count(self) -> int: ...

    def compute_components(self, outputs: ArrayT, noise: ArrayT) -> Components[ArrayT]: ...
