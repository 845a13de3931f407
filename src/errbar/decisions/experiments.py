"""The selection of a batch of experiments, from candidate rows or within bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from errbar.decisions.acquisition import Acquisition, Points
from errbar.decisions.samples import compute_means, draw_networks, get_output_names, to_frame
from errbar.decisions.search_space import Bounds, SearchSpace
from errbar.errors import ErrbarError
from errbar.io.frames import TableLike
from errbar.io.quoting import quote_value, quote_values
from errbar.predictive.base import RandomState, validate_level
from errbar.tabular.ensemble import Ensemble
from errbar.tabular.file_prediction import OutputConfig, build_prediction_columns, make_unique_names
from errbar.tabular.model import TableModel
from errbar.tabular.targets import RegressionTargets
from errbar.tabular.training_rows import validate_choice
from errbar.utils.batching import split_into_chunks
from errbar.utils.random import as_seed
from errbar.utils.validation import validate_integer

OBJECTIVES = ("maximize", "minimize", "explore")
MAX_COUNT = 1000
INITIAL_POINT_COUNT = 1024
BOUNDARY_MARGIN = 0.05
"""Points are drawn this far beyond the unit cube and clipped, so that some lie on its faces."""
MUTATION_SCALES = (0.2, 0.08, 0.03, 0.01)
PARENT_COUNT = 8
OFFSPRING_COUNT = 128
MUTATED_DIMENSION_COUNT = 4
MIN_POSITIVE_MEAN, MAX_LATENT_VALUE = 1e-300, 1e30
CANDIDATE_CHUNK_SIZE = 20_000
SHORTLIST_SIZE = 2000
"""If there are several chunks of candidates, the number that each contributes."""


@dataclass(frozen=True)
class Goal:
    """What a batch optimizes.

    Attributes:
        ensemble: The posterior samples.
        outputs: The indices of the targets or classes that the objective reads.
        sign: −1 to minimize, and otherwise 1.
        best_observed: The objective at the best training target; ∞ if unknown, None to explore.
    """

    ensemble: Ensemble
    outputs: list[int]
    sign: float
    best_observed: float | None

    @classmethod
    def from_objective(cls, ensemble: Ensemble, objective: str, target: Any) -> Self:
        """Resolve the `objective` and `target` of `suggest_experiments`."""
        model, sign = ensemble.model, -1.0 if objective == "minimize" else 1.0
        outputs = _select_outputs(model, objective, target)
        best = np.inf
        if isinstance(targets := model.targets, RegressionTargets):
            limits = np.broadcast_to([targets.low, targets.high], (2, len(targets.median)))
            best = np.max(sign * _convert_to_latent(model, limits)[:, outputs])
        return cls(ensemble, outputs, sign, None if objective == "explore" else best)

    def evaluate_rows(self, coordinates: np.ndarray, rows: pd.DataFrame) -> Points:
        latent = _convert_to_latent(self.ensemble.model, compute_means(self.ensemble, rows))
        samples = self.sign * latent[..., self.outputs]
        features = self.ensemble.model.encoding.transform(rows)
        return Points(coordinates, features, np.ascontiguousarray(samples.transpose(1, 2, 0)))


def suggest_experiments(
    model: TableModel,
    count: int = 4,
    objective: str = "maximize",
    candidates: TableLike | None = None,
    bounds: Bounds | None = None,
    target: Any = None,
    level: float = 0.9,
    random_state: RandomState = None,
) -> pd.DataFrame:
    """Implement the estimators' `suggest_experiments`."""
    validate_level(level)
    validate_choice("objective", objective, OBJECTIVES)
    if validate_integer("count", count) > MAX_COUNT:
        raise ErrbarError(f"`count` must be at most {MAX_COUNT:,}, not {count:,}.")
    if candidates is not None and bounds is not None:
        raise ErrbarError("Give `candidates` or `bounds`, not both.")
    rng = np.random.default_rng(model.seed if random_state is None else as_seed(random_state))
    goal = Goal.from_objective(draw_networks(model, rng), objective, target)
    if candidates is None:
        rows = _search_bounds(goal, SearchSpace.from_bounds(model, bounds), count, rng)
    else:
        rows = _search_candidates(goal, to_frame(candidates, "`candidates`"), count)
    encoded = model.encode_rows(rows)
    config = OutputConfig(level if model.task == "regression" else None)
    added = build_prediction_columns(
        model, model.predict_encoded(*encoded), config, model.format_ood_columns(encoded)
    )
    if candidates is None and model.encoding.has_names:
        rows = rows.dropna(axis="columns", how="all")
    names = make_unique_names(added, [str(name) for name in rows.columns])
    return rows.assign(**dict(zip(names, added.values(), strict=True)))


def _convert_to_latent(model: TableModel, means: np.ndarray) -> np.ndarray:
    """Map `means` (..., outputs) monotonically to a scale on which their posterior is symmetric.

    The long upper tail of a positive mean would otherwise count as a chance of a low value.
    """
    likelihood, transform = model.posterior.likelihood, model.targets.transform
    if transform is None:
        return means
    low, high, _ = likelihood.support
    if not likelihood.standardizes_targets and low >= 0 and high == np.inf:
        return np.log(np.maximum(means, MIN_POSITIVE_MEAN))
    return transform.standardize(means).clip(-MAX_LATENT_VALUE, MAX_LATENT_VALUE)


def _select_outputs(model: TableModel, objective: str, target: Any) -> list[int]:
    """Return the index of `target` among the outputs, or the default ones for `objective`."""
    names = get_output_names(model)
    if target is None:
        if len(names) == (1 if model.task == "regression" else 2):
            return [len(names) - 1]
        if objective == "explore":
            return list(range(len(names)))
        raise ErrbarError(f"Give `target`, the one of {quote_values(names)} to {objective}.")
    for index, name in enumerate(names):
        if name == target or str(name) == str(target):
            return [index]
    raise ErrbarError(f"`target` must be one of {quote_values(names)}, not {quote_value(target)}.")


def _search_candidates(goal: Goal, candidates: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return `count` different rows of `candidates`."""
    if count > len(candidates):
        raise ErrbarError(f"`count` is {count:,}, but there are {len(candidates):,} candidate(s).")
    chunks, shortlists = split_into_chunks(len(candidates), CANDIDATE_CHUNK_SIZE), []
    for chunk in chunks:
        points = goal.evaluate_rows(np.arange(chunk.start, chunk.stop), candidates.iloc[chunk])
        if len(chunks) > 1:
            scores = Acquisition.from_points(points, goal.best_observed, count).score_points(points)
            points = points.take(np.argsort(-scores)[:SHORTLIST_SIZE])
        shortlists.append(points)
    return candidates.iloc[_select_batch(goal, Points.concatenate(shortlists), count)]


def _search_bounds(
    goal: Goal, space: SearchSpace, count: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return `count` different rows of `space`, by random search and then local mutations."""
    dimension_count = len(space.dimensions)

    def evaluate_coordinates(coordinates: np.ndarray) -> Points:
        coordinates = coordinates.clip(0, 1)
        return goal.evaluate_rows(coordinates, space.decode(coordinates))

    def refine_points(points: Points, acquisition: Acquisition) -> Points:
        for scale in MUTATION_SCALES:
            points = points.take(np.argsort(-acquisition.score_points(points))[:PARENT_COUNT])
            parents = np.resize(points.coordinates, (OFFSPRING_COUNT, dimension_count))
            # Mutating a subset keeps the search effective in many dimensions (Regis and
            # Shoemaker, 2013). Heavy-tailed steps can also change a level.
            fraction = max(MUTATED_DIMENSION_COUNT / dimension_count, 0.2)
            steps = (
                scale * rng.standard_t(3, parents.shape) * (rng.random(parents.shape) < fraction)
            )
            points = Points.concatenate([points, evaluate_coordinates(parents + steps)])
        return points.take(np.argsort(-acquisition.score_points(points))[:PARENT_COUNT])

    shape = (INITIAL_POINT_COUNT + 8 * count, dimension_count)
    points = evaluate_coordinates(rng.uniform(-BOUNDARY_MARGIN, 1 + BOUNDARY_MARGIN, shape))
    points = points.take(np.sort(np.unique(points.features, axis=0, return_index=True)[1]))
    if count > len(points.features):
        raise ErrbarError(
            f"`count` is {count:,}, but only {len(points.features):,} different row(s) lie within "
            "the bounds."
        )
    return space.decode(_select_batch(goal, points, count, refine_points))


def _select_batch(
    goal: Goal,
    points: Points,
    count: int,
    refine_points: Callable[[Points, Acquisition], Points] | None = None,
) -> np.ndarray:
    """Return the coordinates of `count` points, from `points` and those of `refine_points`."""
    acquisition, batch = Acquisition.from_points(points, goal.best_observed, count), []
    for _ in range(count):
        if refine_points is not None:
            points = Points.concatenate([points, refine_points(points, acquisition)])
        best = points.take([int(acquisition.score_points(points).argmax())])
        acquisition.add_point(best)
        batch.append(best.coordinates[0])
        # Candidates are identified by their index, and may repeat; other points by their features.
        key = "coordinates" if refine_points is None else "features"
        is_other = getattr(points, key) != getattr(best, key)
        points = points.take(np.flatnonzero(is_other.reshape(len(is_other), -1).any(axis=1)))
    return np.array(batch)
