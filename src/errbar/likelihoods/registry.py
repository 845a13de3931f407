"""The likelihoods by name, for the estimators, the command and `errbar.torch`."""

from errbar.errors import ErrbarError
from errbar.likelihoods.base import Likelihood, Task
from errbar.likelihoods.bernoulli import Bernoulli
from errbar.likelihoods.categorical import Categorical
from errbar.likelihoods.gamma import Gamma
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.likelihoods.hurdle import Hurdle
from errbar.likelihoods.lognormal import LogNormal
from errbar.likelihoods.mixture import Mixture
from errbar.likelihoods.negative_binomial import NegativeBinomial
from errbar.likelihoods.ordinal import Ordinal
from errbar.likelihoods.poisson import Poisson
from errbar.likelihoods.student_t import StudentT

LIKELIHOODS: dict[str, type[Likelihood]] = {
    "gaussian": Gaussian,
    "heteroscedastic": Heteroscedastic,
    "student-t": StudentT,
    "mixture": Mixture,
    "poisson": Poisson,
    "negative-binomial": NegativeBinomial,
    "gamma": Gamma,
    "lognormal": LogNormal,
    "hurdle": Hurdle,
    "ordinal": Ordinal,
    "categorical": Categorical,
    "bernoulli": Bernoulli,
}
DEFAULT_LIKELIHOODS: dict[Task, type[Likelihood]] = {
    "regression": Gaussian,
    "classification": Categorical,
}


def get_likelihood_class(name: str, task: Task | None = None) -> type[Likelihood]:
    """Return the likelihood class that is registered as `name`.

    Args:
        name: A key of `LIKELIHOODS`, or "auto" for the default of `task`.
        task: The task that the likelihood must have; None (the default) accepts any.

    Raises:
        ErrbarError: If `name` is unknown or belongs to another task. It lists the valid names.
    """
    if name == "auto" and task is not None:
        return DEFAULT_LIKELIHOODS[task]
    valid_names = [key for key, cls in LIKELIHOODS.items() if task in (None, cls.task)]
    if name in valid_names:
        return LIKELIHOODS[name]
    problem = f"Unknown likelihood {name!r}"
    if isinstance(name, str) and name in LIKELIHOODS:
        problem = f"The likelihood {name!r} is for {LIKELIHOODS[name].task}, not {task}"
    raise ErrbarError(f"{problem}; choose from {', '.join(valid_names)}.")
