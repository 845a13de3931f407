"""The covariate shift and adversarial attack experiments, which perturb the numeric inputs."""

import numpy as np

from errbar.evaluation import attacks
from errbar.evaluation.predictors import EncodedInputs, Predictor
from errbar.evaluation.trial import Trial, TrialResult

SEVERITIES = (0, 1, 3, 5, 10)
EPSILONS = (0.0, 0.1, 0.25, 0.5, 1.0)


def compute_transfer_direction(trial: Trial, fitted: Predictor) -> np.ndarray | None:
    """Return the FGSM direction against one sample of `fitted`; None if no input is numeric."""
    inputs = trial.encode_rows(fitted, trial.evaluated_rows)
    if fitted.compute_input_stds(inputs.x) is None:
        return None
    baseline = fitted.draw_ensemble(1, trial.create_rng("networks"))
    grad = _compute_loss_gradient(trial, baseline, inputs)
    return attacks.compute_fgsm_direction(baseline, inputs.x, grad)


def evaluate_perturbations(trial: Trial, predictor: Predictor, result: TrialResult) -> None:
    """Score the evaluated rows under Gaussian noise and each attack, in units of input stds."""
    stds = predictor.compute_input_stds(trial.encode_train_subset(predictor, trial.split.train).x)
    if stds is None:
        return
    inputs = trial.encode_rows(predictor, trial.evaluated_rows)
    x, unperturbed = inputs.x, trial.score_subset(predictor, inputs)

    def score_offset(offset: np.ndarray) -> dict[str, float]:
        return trial.score_subset(predictor, inputs._replace(x=(x + offset).astype(x.dtype)))

    noise = stds * trial.create_rng("noise").standard_normal(x.shape)
    for severity in SEVERITIES:
        record = score_offset(severity * noise) if severity else unperturbed
        result.add_records("shift", {"severity": severity} | record)

    transfer = result.transfer_direction if trial.is_baseline else trial.transfer_direction
    # An estimator that has its own column roles has other features than the baseline.
    directions = (
        {"transfer": transfer} if transfer is not None and transfer.shape == x.shape else {}
    )
    if predictor.has_posterior:
        grad = _compute_loss_gradient(trial, predictor, inputs)
        directions |= dict.fromkeys(
            ("fgsm", "pgd"), attacks.compute_fgsm_direction(predictor, x, grad)
        )
    else:
        result.record_skip("FGSM and PGD attacks", "gradients")
    for attack, initial in directions.items():
        for epsilon in EPSILONS:
            radius, direction = epsilon * stds, initial
            if attack == "pgd" and epsilon:
                direction = attacks.compute_pgd_direction(predictor, x, grad, radius, initial)
            record = score_offset(radius * direction) if epsilon else unperturbed
            result.add_records("attack", {"attack": attack, "epsilon": epsilon} | record)


def _compute_loss_gradient(trial: Trial, predictor: Predictor, inputs: EncodedInputs) -> np.ndarray:
    problem, rows = trial.problem, trial.evaluated_rows
    dist = predictor.predict(inputs)
    return attacks.compute_loss_gradient(dist, problem.y[rows], problem.get_censoring(rows))
