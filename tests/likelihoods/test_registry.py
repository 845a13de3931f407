"""The registry, target validation, and the rule that only `likelihoods/` knows the classes."""

import ast
from pathlib import Path

import numpy as np
import pytest

import errbar
from errbar.likelihoods.bernoulli import Bernoulli
from errbar.likelihoods.categorical import Categorical
from errbar.likelihoods.location_scale import LocationScaleLikelihood
from errbar.likelihoods.registry import LIKELIHOODS, get_likelihood_class

CLASS_NAMES = {cls.__name__ for cls in (*LIKELIHOODS.values(), LocationScaleLikelihood)}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_registry_key_equals_likelihood_name(name):
    assert get_likelihood_class(name).name == name


def test_unknown_name_raises_with_names_of_task():
    with pytest.raises(errbar.ErrbarError, match=r"'cauchy'; choose from gaussian, .*ordinal\.$"):
        errbar.BayesianRegressor("map", likelihood="cauchy").fit(np.eye(12), np.arange(12.0))


def test_name_of_other_task_raises_with_names_of_task():
    with pytest.raises(errbar.ErrbarError, match="regression, not classification; choose from cat"):
        get_likelihood_class("mixture", "classification")


@pytest.mark.parametrize(
    ("likelihood", "valid", "invalid"),
    [
        (Categorical(3), [[0], [2]], [[0], [3]]),
        (Categorical(3), [[1]], [[0.5]]),
        (Categorical(3), [[1]], [[0, 1]]),
        (Bernoulli(2), [[0, 0.3]], [[-1, 1]]),
    ],
)
def test_targets_outside_support_raise(likelihood, valid, invalid):
    likelihood.validate_targets(np.array(valid))
    with pytest.raises(errbar.ErrbarError, match=f"The {likelihood.name} likelihood needs"):
        likelihood.validate_targets(np.array(invalid))


def is_class_test(node):
    """Return whether `node` tests a likelihood's class, name or set of attributes."""
    if isinstance(node, ast.Call) and node.args:
        function = ast.unparse(node.func)
        subject = ast.unparse(node.args[0]).lower()
        names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
        is_probe = function in {"isinstance", "issubclass", "type", "getattr", "hasattr"}
        return is_probe and (subject.endswith("likelihood") or bool(names & CLASS_NAMES))
    if isinstance(node, ast.Compare):
        strings = {child.value for child in ast.walk(node) if isinstance(child, ast.Constant)}
        text = ast.unparse(node)
        return "likelihood.name" in text or (
            bool(strings & set(LIKELIHOODS)) and ("likelihood" in text or "name" in text)
        )
    return isinstance(node, ast.MatchClass) and ast.unparse(node.cls) in CLASS_NAMES


@pytest.mark.parametrize(
    "source",
    [
        "isinstance(model, Gaussian | Mixture)",
        "type(self.likelihood)",
        "getattr(likelihood, 'floor', 0)",
        "likelihood.name == other",
        "likelihood in ('auto', 'gaussian')",
    ],
)
def test_scanner_detects_class_test(source):
    assert is_class_test(ast.parse(source, mode="eval").body)


def test_no_likelihood_class_test_outside_likelihoods_package():
    package = Path(errbar.__file__).parent
    violations = [
        f"{path.relative_to(package)}:{node.lineno}: {ast.unparse(node)}"
        for path in package.rglob("*.py")
        if path.parent != package / "likelihoods"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if is_class_test(node)
    ]
    assert violations == []
