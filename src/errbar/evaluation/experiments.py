"""Running one trial: its fit, its scores, then each experiment as a stage that fails alone."""

from errbar import scores
from errbar.evaluation import diagnostics, fidelity
from errbar.evaluation.ood_detection import evaluate_ood_inputs, evaluate_ood_region
from errbar.evaluation.perturbations import compute_transfer_direction, evaluate_perturbations
from errbar.evaluation.predictors import Predictor
from errbar.evaluation.problem import select_rows
from errbar.evaluation.timing import read_clock
from errbar.evaluation.trial import Trial, TrialResult
from errbar.predictive.base import Predictive
from errbar.predictive.censored_scores import compute_censored_pit, compute_pit_coverage
from errbar.predictive.classification import ClassificationPredictive

ENSEMBLE_SIZES = (1, 2, 5, 10, 20, 50, 100)
MAX_PLOTTED_ROW_COUNT = 100


def run_trial(trial: Trial) -> TrialResult:
    """Fit the candidate of `trial` and run its experiments. Exceptions are recorded, not raised."""
    result = TrialResult(trial.candidate.label, trial.split_index)
    with trial.candidate.limit_threads():
        if trial.fidelity_regions is not None:
            with result.record_failure("fidelity"):
                result.summaries = _summarize_regions(trial)
        elif trial.region is None:
            _evaluate_split(trial, result)
        else:
            with result.record_failure(trial.region.kind):
                evaluate_ood_region(trial, trial.region, result)
    return result


def _summarize_regions(trial: Trial) -> dict[str, fidelity.RegionSummary]:
    train, rows_by_region = fidelity.partition_rows(trial.split, trial.fidelity_regions or ())
    # With the candidates' seed, a candidate `hmc` would be identical to the reference.
    seed = int(trial.create_rng("reference").integers(2**32)) if trial.is_reference else trial.seed
    predictor, summaries = trial.candidate.fit(trial.problem, train, seed), {}
    for region, rows in rows_by_region.items():
        X = select_rows(trial.problem.X, trial.sample_rows(rows, fidelity.MAX_REGION_ROW_COUNT))
        summaries[region] = fidelity.summarize_region(predictor, X, is_reference=trial.is_reference)
    return summaries


def _evaluate_split(trial: Trial, result: TrialResult) -> None:
    train, test = trial.split
    with result.record_failure("fit"):
        start_time = read_clock()
        fitted = trial.candidate.fit(trial.problem, train, trial.seed)
        predictor = trial.draw_members(fitted)
        fit_seconds = read_clock() - start_time
        dist, record = trial.score(predictor, trial.encode_rows(predictor, test), test)
        timing = {"fit_seconds": fit_seconds, "predict_seconds": record["seconds"]}
        result.add_records("scores", record | {"seconds": sum(timing.values())})
        result.add_records("timing", timing)
        result.has_atoms = isinstance(dist, diagnostics.RealPredictive) and dist.has_atoms
    if "failures" in result.tables:
        return
    if trial.member_count is not None and not fitted.has_posterior:
        result.record_skip("members")
    if trial.is_baseline and fitted.has_posterior:
        with result.record_failure("transfer attack"):
            result.transfer_direction = compute_transfer_direction(trial, fitted)
    if not trial.is_study:
        return

    with result.record_failure("calibration"):
        _evaluate_calibration(trial, predictor, dist, result)
    with result.record_failure("ensemble size"):
        _evaluate_ensemble_sizes(trial, fitted, result)
    with result.record_failure("shift and attack"):
        evaluate_perturbations(trial, predictor, result)
    if trial.problem.ood_inputs is not None:
        with result.record_failure("unseen inputs"):
            evaluate_ood_inputs(trial, predictor, result)


def _evaluate_calibration(
    trial: Trial, predictor: Predictor, dist: Predictive, result: TrialResult
) -> None:
    test, problem = trial.split.test, trial.problem
    y, censoring = problem.y[test], problem.get_censoring(test)
    if censoring is None:
        result.add_records("retention", *diagnostics.build_retention_records(dist, y))
    if isinstance(dist, ClassificationPredictive):
        result.add_records("reliability", *diagnostics.build_reliability_records(dist, y))
        return
    rows = trial.sample_rows(test, MAX_PLOTTED_ROW_COUNT)
    subset = predictor.predict(trial.encode_rows(predictor, rows))
    assert isinstance(dist, diagnostics.RealPredictive)
    assert isinstance(subset, diagnostics.RealPredictive)
    binned_pit, levels = trial.bin_targets(test).compute_pit(dist), diagnostics.INTERVAL_LEVELS
    if censoring is None:
        pit, coverage = dist.cdf(y), scores.coverage(dist, y, levels)
        records = diagnostics.build_prediction_records(subset, problem.y[rows], rows)
        result.add_records("predictions", *records)
    else:
        pit = compute_censored_pit(dist, y, censoring)
        coverage = compute_pit_coverage(pit, levels)
    records = diagnostics.build_calibration_records(coverage, binned_pit, subset)
    result.add_records("calibration", *records)
    result.add_records("pit", *diagnostics.build_pit_records(pit, binned_pit))


def _evaluate_ensemble_sizes(trial: Trial, fitted: Predictor, result: TrialResult) -> None:
    if not fitted.has_posterior:
        result.record_skip("ensemble size")
        return
    ensemble = fitted.draw_ensemble(max(ENSEMBLE_SIZES), trial.create_rng("networks"))
    inputs = trial.encode_rows(fitted, trial.evaluated_rows)
    for size in ENSEMBLE_SIZES:
        record = trial.score_subset(ensemble.truncate_ensemble(size), inputs)
        result.add_records("ensemble_size", {"members": size} | record)
