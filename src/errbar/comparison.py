"""`errbar.compare` and its result. They use both `evaluation` and `report`, so lie above them."""

import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from errbar.backends.numba.perceptron import Perceptron
from errbar.errors import ErrbarError
from errbar.evaluation.candidates import (
    choose_baseline,
    create_candidate,
    is_fitted,
    is_table_source,
    parse_methods,
)
from errbar.evaluation.ood_regions import choose_regions, extract_numeric_columns
from errbar.evaluation.problem import Problem, convert_inputs, infer_target_task, validate_targets
from errbar.evaluation.ranking import rank_methods
from errbar.evaluation.reference import create_reference, parse_reference
from errbar.evaluation.results import Results
from errbar.evaluation.row_masks import build_row_masks
from errbar.evaluation.runner import Plan, ProgressCallback, run_plan
from errbar.likelihoods.base import Task
from errbar.likelihoods.negative_binomial import NegativeBinomial
from errbar.likelihoods.registry import get_likelihood_class
from errbar.methods.base import DEFAULT_HIDDEN_LAYER_SIZES, Method
from errbar.methods.registry import DEFAULT_COMPARISON, format_method_label, load_method_class
from errbar.predictive.censored_scores import validate_censoring
from errbar.tabular.censored_cells import parse_censored_targets
from errbar.tabular.encoding import Encoding
from errbar.tabular.exposure import find_exposure_name
from errbar.tabular.outliers import ColumnOutliers
from errbar.tabular.schema import Columns
from errbar.tabular.splits import TEST_FRACTION, make_splits
from errbar.tabular.targets import get_target_names
from errbar.utils.batching import count_rows
from errbar.utils.files import PathLike, write_atomically
from errbar.utils.parallel import use_workers
from errbar.utils.validation import validate_integer


class Comparison(Results):
    """The result of `errbar.compare`: its tables, ranking, verdict and HTML report.

    Every table but `splits` starts with the columns `method` and `split`. The table of an
    experiment that did not run is empty, which is also each table's default.

    Attributes:
        methods: The labels, in the order provided.
        settings: The options, data summary and versions that reproduce the run.
        splits: `split`, `train_rows` and `test_rows`; the same for every method.
        scores: The scores on the test rows, and `error` if any fit failed.
        timing: `fit_seconds` and `predict_seconds`.
        calibration: Regression: the central interval's `coverage` and mean `width` by `level`.
        pit: Regression: the `density` of the predictive CDF at the true value, in the bin `pit`.
        predictions: Regression: `row`, `true`, `mean` and the 90% interval `lower`, `upper`, for
            at most 100 test rows.
        reliability: Classification: `rows`, mean `confidence` and `accuracy` by confidence `bin`.
        ensemble_size: `members`, then the scores and `epistemic`.
        shift: `severity`, then the scores and `epistemic`.
        ood: `kind`, `auroc`, `epistemic_ratio`, `coverage`, `seen_coverage` and `feature`.
        distance: `kind`, then the mean `distance` to the nearest training row and the mean
            `epistemic` in each `bin`.
        attack: `attack` and `epsilon`, then the scores and `epistemic`.
        retention: `rmse` or `accuracy` on the most certain fraction `kept` of the test rows.
        fidelity: By `region` (inside, tail, gap): the `wasserstein` distance from the reference's
            predictive, `epistemic_std_ratio` and `reference_r_hat`. `mismatch` is "" if the method
            has the reference's model, else "prior", "architecture", "noise" or "model".
        skipped: The `stage` that an estimator cannot run, and what that `requires`.
        failures: The `stage` that failed, and its `error`.
    """

    @property
    def ranking(self) -> pd.DataFrame:
        """A row per method, best first: mean scores, standard errors, `nll_gap` and `tied`."""
        return rank_methods(self)

    @property
    def verdict(self) -> str:
        """A text summary of the results."""
        from errbar.report.verdict import build_verdict

        return "\n".join(build_verdict(self).values())

    def to_html(self, path: PathLike) -> None:
        """Write the self-contained HTML report to `path`, replacing any file atomically."""
        from errbar.report.html_page import render_page  # matplotlib is slow to import.

        with write_atomically(path) as temporary_path:
            temporary_path.write_text(render_page(self), encoding="utf-8")

    def __repr__(self) -> str:
        table = self.ranking[self.score_names].to_string(float_format="{:.4g}".format)
        return f"{table}\n\n{self.verdict}"

    def _repr_html_(self) -> str:
        from errbar.report.html_page import render_summary

        return render_summary(self)


def compare(
    X: Any,
    y: Any,
    methods: str | Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    task: str | None = None,
    hidden_layer_sizes: int | Sequence[int] = DEFAULT_HIDDEN_LAYER_SIZES,
    activation: str = "relu",
    likelihood: str = "auto",
    bounds: tuple[float | None, float | None] | None = None,
    exposure: str | int | None = None,
    censoring: Any = None,
    splits: int = 5,
    groups: Any = None,
    times: Any = None,
    study: bool = True,
    reference: bool | str | Method = False,
    members: int | None = None,
    ood_feature: str | int | None = None,
    unseen: Any = None,
    categorical: Columns = (),
    numeric: Columns = (),
    drop: Columns = (),
    outliers: str = "keep",
    weight_type: str = "importance",
    random_state: int = 0,
    n_jobs: int = -1,
    progress: ProgressCallback | None = None,
) -> Comparison:
    """Fit and score every method on the same splits and the same architecture.

    Args:
        X: The inputs, (rows, inputs): an array or a data frame. For modules, whatever the module
            takes, with rows on the first axis.
        y: The targets: numbers, (rows,) or (rows, targets), or class labels, (rows,).
        methods: Names such as "renyi:alpha=0", settings objects, and estimators that have
            `predict_proba`, `predict(return_std=True)`, `pred_dist` or `predict_dist`, in a list or
            a dict by label. They may instead be posteriors from `errbar.torch`, for which `X` and
            `y` must be held-out rows, or functions `fit(X, y)` that return such a posterior or an
            estimator. Default None: those of pbp, laplace, renyi, pvi, map, dropout and hmc-linear
            that support the likelihood.
        task: "regression" or "classification". Default None: text, booleans, a categorical dtype
            and two integer values are classes; any other numeric `y` is regression.
        hidden_layer_sizes: The width of each hidden layer, for every method but "auto" and
            "hmc-linear". Default (50,).
        activation: The activation function, for every method but "auto". Default "relu".
        likelihood: The likelihood, for every method but "auto". Default "auto": Gaussian for
            regression, negative binomial with `exposure`, categorical for classification.
        bounds: The target's range (low, high), for every method. Default None.
        exposure: The column of `X` to which the mean is proportional, for every method. Another
            library's estimator gets it as an input. Default None.
        censoring: Shaped like `y`: 0 for an exact value, 1 if the true value is above `y`, and −1
            if it is below. Default None: from any cells of `y` such as "<0.5".
        splits: The number of splits, each of which tests on a fifth of the rows. Fitted
            posteriors are scored on this many folds. Default 5.
        groups: A group for each row, (rows,); no split divides a group. Default None.
        times: A number or date for each row, (rows,); a split then trains on earlier rows only.
            Default None.
        study: Whether to also evaluate calibration, ensemble size, covariate shift, OOD detection
            and adversarial attacks. Default True.
        reference: Whether to measure each method's distance from HMC under a shared prior, on up
            to three splits. Settings such as "hmc:prior_std=0.5" or `errbar.HMC(samples=2000)`
            configure that sampler. Without `prior_std`, the prior gives the network's output a std
            of twice the target's. Default False.
        members: Score ensembles of this many posterior samples. Default None: each method's own
            predictive distribution.
        ood_feature: The name or index of the input whose tail and gap are the OOD regions. Default
            None: another input for each split, the most predictive first.
        unseen: OOD inputs, (any rows, inputs), to distinguish from the test rows. Default None.
        categorical: The names or indices of columns to treat as categories. Default ().
        numeric: Columns to treat as numbers, although they look like ids or codes. Default ().
        drop: Columns to exclude. Default ().
        outliers: "keep" (the default) or "drop" the rows whose target is an outlier.
        weight_type: "importance" (the default) counts duplicate rows once; "frequency" counts
            every copy.
        random_state: The non-negative integer seed of the splits and the fits. Default 0.
        n_jobs: The number of workers, which does not affect the results. Default -1: every core,
            or all workers of joblib's active backend.
        progress: Called with the number of completed fits, their total, and the latest method's
            label. Default None.

    Returns:
        The tables, ranking and report. A method that fails is recorded in `failures`.

    Raises:
        ErrbarError: If an argument is invalid, or if every fit fails with the same error.
    """
    sources = {} if methods is None else parse_methods(methods)
    first = next(iter(sources.values()), None)
    is_table, is_held_out = first is None or is_table_source(first), is_fitted(first)
    if (sampler := parse_reference(reference)) is not None and not is_table:
        raise ErrbarError("`reference` requires table methods, not posteriors or functions.")
    target_options = {"bounds": bounds, "exposure": exposure}
    has_target_options = any(value is not None for value in target_options.values())
    if has_target_options and not is_table:
        raise ErrbarError("`bounds` and `exposure` require table methods or estimators.")
    if task is None and (has_target_options or censoring is not None):
        task = "regression"
    if task is None and any(hasattr(source, "predict_proba") for source in sources.values()):
        task = "classification"
    task = _resolve_task(task, y, first)
    if task == "regression":
        y, censoring = parse_censored_targets(y, censoring)
    elif has_target_options or censoring is not None:
        raise ErrbarError("`bounds`, `exposure` and censoring are for regression.")
    if censoring is not None and not (is_table or is_held_out):
        raise ErrbarError("A function fit(X, y) cannot be given censored targets.")
    if likelihood == "auto" and exposure is not None:
        likelihood = NegativeBinomial.name
    likelihood_class = get_likelihood_class(likelihood, task)
    if not sources:
        is_censored = bounds is not None or censoring is not None
        sources = {
            cls.name: cls()
            for cls in map(load_method_class, DEFAULT_COMPARISON)
            if cls.supports_likelihood(likelihood_class)
            and (cls.supports_censoring or not is_censored)
        }
    splits = validate_integer("splits", splits)
    seed = validate_integer("random_state", random_state, minimum=0)
    members = None if members is None else validate_integer("members", members)
    if n_jobs == 0:
        raise ErrbarError("n_jobs cannot be 0; -1 means every core.")
    sizes = tuple(np.atleast_1d(hidden_layer_sizes).tolist())
    Perceptron(1, sizes, 1, activation)  # Raise once, instead of failing in every fit.
    shared = {"activation": activation, "likelihood": likelihood}
    architecture, reported = {"hidden_layer_sizes": sizes, **shared}, {"hidden": sizes, **shared}

    X = convert_inputs(X, is_table=is_table)
    unseen = None if unseen is None else convert_inputs(unseen, is_table=is_table)
    row_count = count_rows(X)
    targets = validate_targets(y, row_count, task, is_table=is_table)
    split_by = "time" if times is not None else "random" if groups is None else "group"
    censoring = validate_censoring(censoring, targets.shape)
    original_y = convert_inputs(y, is_table=False)
    problem = Problem(
        X, targets, original_y, task, split_by, unseen, censoring, find_exposure_name(X, exposure)
    )
    split_rng, region_rng = np.random.default_rng(seed).spawn(2)
    strata: dict[str, Any] = {"classes": problem.labels, "groups": groups, "times": times}
    test_fraction = 1 / splits if is_held_out else TEST_FRACTION
    folds = make_splits(row_count, splits, split_rng, test_fraction=test_fraction, **strata)

    roles = {"categorical": categorical, "numeric": numeric, "drop": drop}
    encoding, is_scored = None, np.ones(row_count, bool)
    if is_table:
        clipped: list[ColumnOutliers] = []
        regression_y = targets if task == "regression" else None
        encoding = Encoding.fit(
            X, target=regression_y, on_outliers=clipped.extend, exposure=problem.exposure, **roles
        )
        is_trained, is_scored = build_row_masks(problem, encoding, clipped, outliers, weight_type)
        folds = [fold.filter_rows(is_trained, is_scored) for fold in folds]
    options = roles | target_options | {"weight_type": weight_type}
    candidates = [
        create_candidate(*item, problem, options, architecture, seed) for item in sources.items()
    ]
    baseline = choose_baseline(candidates, options | architecture) if study else None
    regions = []
    if (study or sampler) and not is_held_out:
        columns = extract_numeric_columns(X, encoding, ood_feature)
        feature = None if ood_feature is None else next(iter(columns))
        encoded_y = problem.encode_targets()
        regions = choose_regions(columns, encoded_y, len(folds), region_rng, feature, is_scored)

    reference_candidate = None
    if sampler and encoding:
        # With "auto", a preset could choose another likelihood than the reference's.
        shared_model = options | architecture | {"likelihood": likelihood_class.name}
        reference_candidate = create_reference(sampler, shared_model, encoding.feature_count)

    plan = Plan(problem, candidates, folds, seed, members, baseline, regions, reference_candidate)
    # A module is not thread-safe, and PyTorch already uses every core.
    with use_workers(n_jobs if is_table else 1):
        tables, is_binned = run_plan(plan, progress or (lambda *_: None))

    settings = {
        "data": None,
        "target": list(get_target_names(y)) or ["y"],
        "task": task,
        "rows": row_count,
        "inputs": len({*encoding.columns} - {problem.exposure})
        if encoding
        else problem.input_count,
        "splits": len(folds),
        "split_by": "held-out" if is_held_out else split_by,
        "seed": seed,
        **(reported if is_table else dict.fromkeys(reported)),
        "bounds": None if bounds is None else [None if b is None else float(b) for b in bounds],
        "exposure": problem.exposure,
        "censored_rows": problem.count_censored_rows() or None,
        "binned": is_binned,
        "members": members,
        "ood_feature": None if ood_feature is None else str(ood_feature),
        "left_out": list(encoding.dropped_columns) if encoding else [],
        "categories": [column.name for column in encoding.category_encoders] if encoding else [],
        "own_architecture": [each.label for each in candidates if each.has_own_architecture],
        "encoded_inputs": [each.label for each in candidates if getattr(each, "table_error", None)],
        "reference": reference_candidate and format_method_label(reference_candidate.method),
        "methods": {candidate.label: candidate.format_settings() for candidate in candidates},
        "versions": _get_versions(uses_torch=not is_table),
        "command": None,
    }
    return Comparison(methods=tuple(sources), settings=settings, **tables)


def _resolve_task(task: str | None, y: Any, source: Any) -> Task:
    """Return `task` if provided, else that of a fitted `source`, else the one inferred from `y`."""
    if task in ("regression", "classification"):
        return "regression" if task == "regression" else "classification"
    if task is not None:
        raise ErrbarError(f"task must be 'regression' or 'classification', not {task!r}.")
    if is_fitted(source):
        return source.posterior.likelihood.task
    # A fitting function chooses its likelihood only after the splits are made.
    return infer_target_task(y, allows_class_indices=callable(source))


def _get_versions(*, uses_torch: bool) -> dict[str, str]:
    packages = ("errbar", "numpy", "scipy", "numba", "pandas", *["torch"] * uses_torch)
    system = {"Python": platform.python_version(), platform.system(): platform.machine()}
    return {name: version(name) for name in packages} | system
