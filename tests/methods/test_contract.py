"""The contract of every method in the registry."""

import pickle
import random
import subprocess
import sys
from dataclasses import fields
from functools import cache

import numpy as np
import pytest

from errbar import BayesianClassifier, BayesianRegressor
from errbar.errors import ErrbarError
from errbar.methods.registry import METHODS, replace_settings, resolve_method

# Short runs, for the properties that do not depend on convergence.
SHORT_RUN = {"epochs": 20, "effort": 0.02, "warmup": 20, "chains": 2, "members": 2}
CONVERGED_RUN = {"epochs": 200, "effort": 0.4, "warmup": 60, "chains": 2, "members": 3}
LIKELIHOODS = ["gaussian", "heteroscedastic", "student-t", "mixture"]

parametrize_methods = pytest.mark.parametrize("name", METHODS)


def parametrize_methods_except(*excluded):
    return pytest.mark.parametrize("name", [name for name in METHODS if name not in excluded])


def build_short_method(name, lengths=SHORT_RUN):
    method = resolve_method(name)
    field_names = {field.name for field in fields(method)}
    settings = {key: value for key, value in lengths.items() if key in field_names}
    if name == "langevin":  # Its batches are large, so an epoch is few steps.
        settings["epochs"] *= 8
    if name.startswith("hmc"):
        settings |= {"samples": lengths["warmup"], "leapfrog_steps": lengths["warmup"] // 3}
    return replace_settings(method, settings)


def build_regressor(name, lengths=SHORT_RUN, **options):
    return BayesianRegressor(build_short_method(name, lengths), **{"n_jobs": 1, **options})


def make_table(row_count=200, seed=0, noise=0.3):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (row_count, 3))
    return x, x[:, 0] + 0.4 * x[:, 1] + noise * rng.normal(size=row_count)


@cache
def fit_short_regressor(name):
    return build_regressor(name).fit(*make_table())


def make_curve(name, row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, (row_count, 1))
    truth = 0.2 * x[:, 0] if name == "hmc-linear" else np.sin(x[:, 0])
    return x, truth + 0.3 * rng.normal(size=row_count), truth


@cache
def fit_curve(name):
    method = "hmc:warmup=150:samples=150:leapfrog_steps=25" if name == "hmc" else name
    return BayesianRegressor(method, n_jobs=1).fit(*make_curve(name, 1000, 0)[:2])


def predict_without_inflation(model, x):
    """Return the posterior's prediction without the table model's OOD variance inflation."""
    return model.model_.predict_encoded(model.model_.encoding.transform(np.array(x)))


def compute_coverage(dist, y):
    lower, upper = dist.interval(0.9)
    return np.mean((lower <= y) & (y <= upper), axis=0)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values), axis=0))


def assert_valid_distribution(dist):
    assert np.isfinite([dist.mean, dist.std]).all()
    assert np.all(dist.aleatoric_std > 0)
    assert np.all(dist.epistemic_std >= 0)
    assert dist.std**2 == pytest.approx(dist.aleatoric_std**2 + dist.epistemic_std**2, rel=1e-4)


@parametrize_methods
def test_default_settings_fit_a_curve_and_its_noise(name):
    x, y, truth = make_curve(name, 3000, 1)
    dist = fit_curve(name).predict_dist(x)
    assert compute_rms(dist.mean - truth) < 0.1
    assert 0.85 <= compute_coverage(dist, y) <= 0.95
    assert dist.aleatoric_std.mean() == pytest.approx(0.3, rel=0.25)


@parametrize_methods_except("map", "hmc-linear")
def test_epistemic_std_increases_outside_training_range(name):
    near, far = predict_without_inflation(fit_curve(name), [[5.0], [20.0]]).epistemic_std
    assert far > 3 * near


@parametrize_methods
def test_sampled_networks_match_the_predictive_distribution(name):
    model, (x, y, _) = fit_curve(name), make_curve(name, 500, 2)
    networks = model.sample_networks(200)
    expected, sampled = model.predict_dist(x), networks.predict_dist(x)
    assert compute_rms(sampled.mean - y) == pytest.approx(compute_rms(expected.mean - y), rel=0.1)
    assert sampled.log_prob(y).mean() == pytest.approx(expected.log_prob(y).mean(), abs=0.2)
    outputs = networks.predict(x)
    std, epistemic = outputs.std(axis=0).mean(), expected.epistemic_std.mean()
    assert 0.5 * epistemic - 1e-6 <= std <= 2 * epistemic + 1e-6
    assert networks[3].predict(x) == pytest.approx(outputs[3], abs=1e-4)


@parametrize_methods
@pytest.mark.parametrize(("scale", "shift"), [(1e5, 5e5), (100, 500), (1e5, 1.5e6)])
def test_predictions_are_equivariant_to_affine_target_transforms(name, scale, shift):
    x, y = make_table()
    original = fit_short_regressor(name).predict_dist(x)
    transformed = build_regressor(name).fit(x, scale * y + shift).predict_dist(x)
    assert_valid_distribution(transformed)
    assert (transformed.mean - shift) / scale == pytest.approx(original.mean, abs=0.1)
    assert transformed.std / scale == pytest.approx(original.std, rel=0.1)


@parametrize_methods
def test_column_vector_target_equals_flat_target(name):
    x, y = make_table()
    column = build_regressor(name).fit(x, y[:, None]).predict(x)
    assert np.array_equal(column.ravel(), fit_short_regressor(name).predict(x))


@parametrize_methods
def test_duplicate_and_constant_columns_give_valid_predictions(name):
    x, y = make_table()
    x = np.column_stack([x, x[:, 0], np.full(len(x), 7.0)])
    assert_valid_distribution(build_regressor(name).fit(x, y).predict_dist(x))


@parametrize_methods
def test_outlier_target_gives_valid_predictions(name):
    for seed in range(5):
        x, y = make_table(60, seed)
        y += 5
        y[y.argmax()] *= 10
        assert_valid_distribution(
            build_regressor(name, random_state=seed).fit(x, y).predict_dist(x)
        )


@parametrize_methods
def test_two_targets_have_separate_noise_scales(name):
    def make_two_targets(row_count, seed):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-2, 2, (row_count, 2))
        return x, x @ [[0.5, 1], [0.2, -1]] + [0.05, 1.0] * rng.normal(size=(row_count, 2))

    x, y = make_two_targets(2000, 1)
    dist = build_regressor(name, CONVERGED_RUN).fit(*make_two_targets(600, 0)).predict_dist(x)
    assert dist.aleatoric_std.mean(axis=0) == pytest.approx([0.05, 1.0], rel=0.25)
    assert compute_coverage(dist, y) == pytest.approx([0.905, 0.905], abs=0.055)


@parametrize_methods_except("pbp", "hmc-linear")
def test_heteroscedastic_noise_is_tracked(name):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (800, 1))
    y = x[:, 0] + (0.1 + 0.5 * abs(x[:, 0])) * rng.normal(size=800)
    model = build_regressor(name, CONVERGED_RUN, likelihood="heteroscedastic").fit(x, y)
    grid = np.array([-1.6, -0.8, 0.4, 0.8, 1.6])
    std = model.predict_dist(grid[:, None]).aleatoric_std
    assert std == pytest.approx(0.1 + 0.5 * abs(grid), rel=0.3)


@parametrize_methods_except("pbp")
@pytest.mark.parametrize("likelihood", LIKELIHOODS[1:])
def test_every_likelihood_fits(name, likelihood):
    model = build_regressor(name, SHORT_RUN | {"epochs": 150}, likelihood=likelihood).fit(
        *make_table()
    )
    x, y = make_table(500, 1)
    dist = model.predict_dist(x)
    assert_valid_distribution(dist)
    assert dist.log_prob(y).mean() > -0.7  # The truth scores -0.21, and ignoring x -1.66.


def test_pbp_rejects_unsupported_likelihoods():
    x, y = make_table()
    with pytest.raises(ErrbarError, match="pbp"):
        build_regressor("pbp", likelihood="heteroscedastic").fit(x, y)
    with pytest.raises(ErrbarError, match="pbp"):
        BayesianClassifier("pbp").fit(x, y > 0)


def make_labeled_table(row_count, seed):
    x, y = make_table(row_count, seed)
    return x, np.array(["low", "middle", "high"])[np.digitize(y, [-0.7, 0.7])]


@cache
def fit_short_classifier(name):
    method = build_short_method(name, SHORT_RUN | {"epochs": 100})
    return BayesianClassifier(method, n_jobs=1).fit(*make_labeled_table(300, 0))


@parametrize_methods_except("pbp")
def test_classification_is_accurate_and_entropy_decomposes(name):
    x, labels = make_labeled_table(1000, 1)
    dist = fit_short_classifier(name).predict_dist(x)
    assert np.mean(dist.label == labels) > 0.8
    assert dist.log_prob(labels).mean() > -0.4
    assert dist.probs.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert dist.entropy == pytest.approx(dist.aleatoric + dist.epistemic, abs=1e-5)


def assert_gradient_matches_differences(model):
    fitted, rng = model.model_, np.random.default_rng(0)
    x = fitted.encoding.transform(0.9 * make_table(30, 2)[0])
    cotangents = rng.normal(size=fitted.predict_encoded(x).mean.shape)

    def project_mean(x):
        return (fitted.predict_encoded(x).mean * cotangents).reshape(len(x), -1).sum(axis=1)

    steps = 2e-3 * np.eye(x.shape[1], dtype=x.dtype)
    differences = np.column_stack(
        [(project_mean(x + step) - project_mean(x - step)) / 4e-3 for step in steps]
    )
    errors = abs(fitted.compute_mean_gradient(x, cotangents) - differences)
    # A few differences straddle a kink of ReLU.
    assert np.quantile(errors, 0.8) < 0.01 * abs(differences).mean()


@parametrize_methods
def test_input_gradients_match_finite_differences(name):
    assert_gradient_matches_differences(fit_short_regressor(name))
    if name != "pbp":
        assert_gradient_matches_differences(fit_short_classifier(name))


@parametrize_methods
def test_prediction_is_independent_of_the_batch(name):
    model, x = fit_short_regressor(name), make_table(100, 3)[0]
    single, batched = model.predict_dist(x[70:71]), model.predict_dist(x)
    assert single.mean[0] == pytest.approx(batched.mean[70], abs=1e-4)
    assert single.std[0] == pytest.approx(batched.std[70], rel=1e-3)


@parametrize_methods
def test_seed_determines_the_fit_for_any_n_jobs_and_global_rng_state_is_unchanged(name):
    def get_global_rng_states():
        return pickle.dumps((np.random.get_state(), random.getstate()))  # noqa: NPY002

    x, y = make_table()
    first = fit_short_regressor(name).predict(x, return_std=True)
    np.random.random()  # noqa: NPY002
    before = get_global_rng_states()
    second = build_regressor(name, n_jobs=2).fit(x, y).predict(x, return_std=True)
    assert get_global_rng_states() == before
    assert np.array_equal(first, second)
    assert not np.array_equal(first[0], build_regressor(name, random_state=1).fit(x, y).predict(x))


UNGUARDED_SCRIPT = """
import sys
import numpy as np
import errbar

x = np.load("x.npy")
predictions = {name: errbar.load(name).predict(x, return_std=True) for name in sys.argv[1:]}
np.savez("predictions.npz", **predictions)
chains = errbar.HMC(warmup=20, samples=10, leapfrog_steps=4)
errbar.BayesianRegressor(chains, n_jobs=2).fit(x, x[:, 0] + x[:, 1] ** 2)
"""


def test_script_without_main_guard_loads_every_method_and_runs_chains(tmp_path):
    x = make_table(50, 4)[0]
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    for name in METHODS:
        fit_short_regressor(name).save(tmp_path / name)
    subprocess.run([sys.executable, "script.py", *METHODS], cwd=tmp_path, check=True, timeout=300)
    with np.load(tmp_path / "predictions.npz") as predictions:
        for name in METHODS:
            assert np.array_equal(
                predictions[name], fit_short_regressor(name).predict(x, return_std=True)
            )
