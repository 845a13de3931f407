"""The plot of a fitted model's training objective against the epoch."""

from typing import Any

from matplotlib.axes import Axes

from errbar.core.posterior import Posterior
from errbar.errors import ErrbarError
from errbar.report.style import assign_styles, prepare_axes

OBJECTIVE_TITLES = {
    "elbo": "ELBO",
    "renyi_bound": "Rényi bound",
    "log_marginal_likelihood": "Log marginal likelihood",
    "loss": "Training loss",
    "log_likelihood": "Log-likelihood",
}


def history(model: Any, objective: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot an objective that was recorded during training.

    Args:
        model: A fitted `BayesianRegressor` or `BayesianClassifier`, or the result of
            `errbar.torch.fit`.
        objective: A key of the posterior's `history`, such as "elbo" or "loss". Default: the first.
        ax: The Axes to draw on. Default: those of a new figure.

    Returns:
        The Axes.

    Raises:
        ErrbarError: `model` is not fitted, or its history is empty or lacks `objective`.
    """
    fitted = getattr(model, "model_", model)
    if not isinstance(posterior := getattr(fitted, "posterior", None), Posterior):
        raise ErrbarError("`model` must be a fitted errbar estimator or module posterior.")
    name, objectives = fitted.method.name, [key for key in posterior.history if key != "epoch"]
    if not objectives:
        raise ErrbarError(
            f"The history of this {name} model is empty: its fit ran no training epochs, or it was "
            "loaded from a file without one."
        )
    objective = objectives[0] if objective is None else objective
    if objective not in objectives:
        raise ErrbarError(f"The history has no objective {objective!r}, only {objectives}.")
    ax = prepare_axes(ax, "Epoch", OBJECTIVE_TITLES.get(objective, objective))
    epochs, values = posterior.history["epoch"], posterior.history[objective]
    color, marker = assign_styles([name])[name]
    ax.plot(epochs, values, color=color, marker=marker if len(epochs) == 1 else "", label=name)
    return ax
