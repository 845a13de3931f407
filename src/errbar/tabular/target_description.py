"""The one-line description of a regression's likelihood and support."""

from errbar.io.quoting import quote_value
from errbar.likelihoods.regression import RegressionLikelihood
from errbar.tabular.targets import RegressionTargets


def describe_target_model(
    likelihood: RegressionLikelihood, targets: RegressionTargets, exposure: str | None
) -> str:
    """Return the description of `likelihood`, then each bound of `targets` and the `exposure`."""
    phrases = [likelihood.description]
    for bound in targets.transform.bounds:
        name = targets.names[bound.target] if targets.names else f"y{bound.target}"
        subject = f"{quote_value(name)} " if likelihood.target_count > 1 else ""
        knot, side = bound.value + bound.sign * bound.width, int(bound.sign < 0)
        if bound.width == 0:
            phrase = f"{('at least', 'at most')[side]} {bound.value:g}, with a point mass there"
        else:
            phrase = f"{('above', 'below')[side]} {bound.value:g}"
            if (
                bound.sign
                * (knot - (targets.low, targets.high)[side].take(bound.target, mode="clip"))
                > 0
            ):
                phrase += f", on a log scale as far as {knot:.4g}"
        phrases.append(subject + phrase)
    if exposure is not None:
        phrases.append(f"proportional to {quote_value(exposure)}")
    if likelihood.outliers is not None:
        phrases.append("extreme values in a separate component")
    return "; ".join(phrases)
