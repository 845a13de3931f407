import numpy as np
import pandas as pd
import pytest

import errbar
from errbar.cli import main
from errbar.tabular.duplicates import find_duplicate_rows
from errbar.tabular.encoding import Encoding

METHOD = "laplace:epochs=300"


def make_table(row_count=60, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 4))
    return X, 2 * X[:, 0] + X[:, 1] + rng.normal(size=row_count)


def fit_regressor(X, y, sample_weight=None, **options):
    return errbar.BayesianRegressor(METHOD, n_jobs=1, **options).fit(X, y, sample_weight)


def find_duplicates(X, y):
    return find_duplicate_rows(X, np.asarray(y, float)[:, None], lambda: Encoding.fit(X))


@pytest.mark.parametrize(("copy_count", "weight"), [(5, 1), (1, 1000), (3, 1e-4)])
def test_duplicates_and_uniform_weights_give_the_unweighted_fit(copy_count, weight, caplog):
    (X, y), (new_X, new_y) = make_table(), make_table(1000, seed=1)
    weights = np.full(60 * copy_count, weight)
    dist = fit_regressor(np.tile(X, (copy_count, 1)), np.tile(y, copy_count), weights).predict_dist(
        new_X
    )
    np.testing.assert_allclose(dist.std, fit_regressor(X, y).predict_dist(new_X).std, rtol=1e-3)
    assert 0.85 <= errbar.scores.coverage(dist, new_y) <= 0.97
    assert (f"{60 * (copy_count - 1)} row(s) repeat" in caplog.text) == (copy_count > 1)


@pytest.mark.parametrize("weight_type", ["importance", "frequency"])
def test_weights_set_the_posterior_width_of_a_mean(weight_type):
    rng = np.random.default_rng(0)
    y, weights = rng.normal(size=400), rng.integers(1, 30, 400)
    X = np.tile([[0.0], [1.0]], (200, 1))
    model = fit_regressor(X, y, weights, hidden_layer_sizes=(), weight_type=weight_type)
    dist = model.predict_dist([[0.5]])
    count = (
        weights.sum() ** 2 / np.sum(weights**2) if weight_type == "importance" else weights.sum()
    )
    # The prior that the marginal likelihood selects can only narrow the posterior further.
    assert dist.epistemic_std < 1.1 * dist.aleatoric_std / np.sqrt(count)
    fixed = model.set_params(method=f"{METHOD}:prior_precision=0.01").fit(X, y, weights)
    dist = fixed.predict_dist([[0.5]])
    assert dist.epistemic_std == pytest.approx(dist.aleatoric_std / np.sqrt(count), rel=0.1)


def test_partial_fit_scales_importance_weights_across_batches():
    X, y = make_table(300)
    stds = []
    for weight in (1, 1000):
        model = errbar.BayesianRegressor(METHOD, n_jobs=1)
        for start in (0, 100, 200):
            model.partial_fit(X[start : start + 100], y[start : start + 100], np.full(100, weight))
        stds.append(model.predict_dist(X).std)
    np.testing.assert_allclose(*stds, rtol=1e-3)


@pytest.mark.parametrize("decimals", [8, 1, -1])
def test_copies_are_found_despite_rounding_and_row_ids(decimals):
    X, y = make_table()
    y = np.round(y * (1000 if decimals < 0 else 1), decimals)
    frame = pd.DataFrame(np.tile(X, (3, 1)), columns=list("abcd")).assign(row_id=range(180))
    np.testing.assert_array_equal(find_duplicates(frame, np.tile(y, 3)), np.arange(180) >= 60)


EXPECTED_TIES = {
    "counts": lambda rng, x: rng.poisson(1 + x),
    "large counts": lambda rng, x: rng.poisson(200 * (1 + x)),
    "zero costs": lambda rng, x: (rng.random(len(x)) < 0.2) * rng.lognormal(5, 1, len(x)),
    "capped": lambda rng, x: np.minimum(rng.normal(x), 2.25),
    "fixed payout": lambda rng, x: np.where(rng.random(len(x)) < 0.3, 1.5, rng.normal(x)),
    "shared price list": lambda rng, x: rng.lognormal(3, 1, 40).round(2)[
        rng.zipf(1.6, len(x)) % 40
    ],
    "price list for each input": lambda rng, x: rng.lognormal(3, 1, (4, 9))[
        x, rng.zipf(1.6, len(x)) % 9
    ],
    "heaped wages": lambda rng, x: np.where(
        rng.random(len(x)) < 0.6,
        rng.choice(rng.uniform(200, 900, 60), len(x)),
        rng.uniform(200, 900, len(x)),
    ),
    "rounded replicates": lambda rng, x: rng.normal(10 * x).round(1),
}


@pytest.mark.parametrize("kind", EXPECTED_TIES)
def test_expected_ties_are_not_duplicates(kind):
    rng = np.random.default_rng(0)
    x = rng.integers(4, size=1000)
    assert not find_duplicates(x[:, None], EXPECTED_TIES[kind](rng, x)).any()


@pytest.mark.parametrize("kind", ["counts", "zero costs", "shared price list"])
def test_discrete_targets_are_copies_only_if_continuous_inputs_repeat_with_them(kind):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 3)), EXPECTED_TIES[kind](rng, rng.integers(4, size=60))
    is_duplicate = find_duplicates(np.tile(X, (5, 1)), np.tile(y, 5))
    np.testing.assert_array_equal(is_duplicate, np.arange(300) >= 60)
    replicate_y = EXPECTED_TIES[kind](rng, np.tile(rng.integers(4, size=60), 5))
    assert not find_duplicates(np.tile(X, (5, 1)), replicate_y).any()


def test_a_few_repeated_ratings_keep_their_frequency():
    rng = np.random.default_rng(0)
    rows = np.append(np.arange(200), np.arange(30))
    assert not find_duplicates(rng.normal(size=(200, 3))[rows], rng.integers(3, 9, 200)[rows]).any()


def test_dominant_weight_is_rejected():
    with pytest.raises(errbar.ErrbarError, match="effective sample size of 1"):
        fit_regressor(*make_table(), np.append(1e6, np.ones(59)))


def test_point_mass_keeps_its_fraction_when_every_row_is_copied():
    rng = np.random.default_rng(0)
    x = rng.integers(4, size=300)
    y = np.tile(EXPECTED_TIES["zero costs"](rng, x), 5)
    retained = y[~find_duplicates(np.tile(x, 5)[:, None], y)]
    np.testing.assert_array_equal(np.sort(retained), np.sort(y[:300]))


def test_frequency_weights_keep_duplicates():
    X, y = make_table()
    assert (
        fit_regressor(np.tile(X, (2, 1)), np.tile(y, 2), weight_type="frequency").model_.row_count
        == 120
    )
    with pytest.raises(errbar.ErrbarError, match="weight_type must be"):
        fit_regressor(X, y, weight_type="survey")


def test_no_copy_of_a_training_row_is_held_out(tmp_path, capsys):
    X, y = make_table(100)
    X, y = np.tile(X, (4, 1)), np.tile(y, 4)
    result = errbar.compare(X, y, ["map:epochs=5"], study=False, n_jobs=1)
    assert result.splits["test_rows"].sum() == 100
    pd.DataFrame(X, columns=list("abcd")).assign(y=y).to_csv(tmp_path / "t.csv", index=False)
    options = ["--target", "y", "--method", "map:epochs=5", "--calibrate", "--out"]
    assert main(["fit", str(tmp_path / "t.csv"), *options, str(tmp_path / "model")]) == 0
    messages = capsys.readouterr().err
    assert "to 80 rows" in messages
    assert "on 20 held-out rows" in messages
