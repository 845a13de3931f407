import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from errbar.evaluation import diagnostics
from errbar.likelihoods.categorical import Categorical
from errbar.likelihoods.gaussian import Gaussian
from errbar.predictive.chunks import OutputChunks, Outputs


def build_gaussian_predictive(mean, noise, variance=None):
    likelihood = Gaussian()
    raw = likelihood.to_raw_scale(np.array([[noise]]))
    extra = None if variance is None else variance[:, None]
    return likelihood.build_predictive(
        OutputChunks.from_outputs(Outputs(mean[None, :, None], raw, extra))
    )


def get_column(records, name):
    return np.array([record[name] for record in records])


@pytest.mark.parametrize("seed", range(5))
def test_auroc_matches_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    in_distribution, ood = rng.integers(1, 8, 40), rng.integers(2, 10, 25)
    actual = diagnostics.score_ood_detection(in_distribution, ood)
    expected = roc_auc_score([0] * 40 + [1] * 25, np.r_[in_distribution, ood])
    assert actual["auroc"] == pytest.approx(expected)
    assert actual["epistemic_ratio"] == pytest.approx(ood.mean() / in_distribution.mean())


def test_zero_uncertainty_gives_chance_auroc_and_unit_ratio():
    assert diagnostics.score_ood_detection(np.zeros(4), np.zeros(3)) == {
        "auroc": 0.5,
        "epistemic_ratio": 1,
    }


def test_overconfident_predictive_has_u_shaped_pit_and_undercovers():
    y = np.random.default_rng(0).standard_normal(4000)
    calibrated, overconfident = (
        build_gaussian_predictive(np.zeros(4000), noise) for noise in (1.0, 0.2)
    )
    records = diagnostics.build_pit_records(overconfident.pit(y), calibrated.pit(y))
    assert get_column(records, "binned_density") == pytest.approx(1, abs=0.15)
    density = get_column(records, "density")
    assert min(density[0], density[-1]) > 10 * density[5]
    curve = diagnostics.build_calibration_records(
        diagnostics.INTERVAL_LEVELS, overconfident.pit(y), overconfident
    )
    assert (get_column(curve, "binned_coverage") < get_column(curve, "level") / 2).all()
    assert curve[-2]["level"] == 0.9
    assert curve[-2]["width"] == pytest.approx(2 * 1.644854 * 0.2, rel=1e-4)


def test_retention_sorts_rows_by_uncertainty():
    rng = np.random.default_rng(0)
    variance, y = rng.random(50), rng.standard_normal(50)
    actual = get_column(
        diagnostics.build_retention_records(
            build_gaussian_predictive(np.zeros(50), 0.1, variance), y
        ),
        "rmse",
    )
    ordered = y[np.argsort(variance)]
    assert actual == pytest.approx([np.sqrt(np.mean(ordered[:n] ** 2)) for n in range(5, 51, 5)])


def test_retention_is_constant_for_tied_uncertainties():
    y = np.arange(20.0)
    actual = get_column(
        diagnostics.build_retention_records(build_gaussian_predictive(np.zeros(20), 1.0), y), "rmse"
    )
    assert actual == pytest.approx(np.sqrt(np.mean(y**2)))


def test_reliability_and_retention_of_classes():
    confidence = np.repeat([0.95, 0.65], 10)
    logits = np.log(np.column_stack([confidence, 1 - confidence]))[None]
    dist = Categorical(2).build_predictive(
        OutputChunks.from_outputs(Outputs(logits, np.zeros((1, 0))))
    )
    y = np.r_[np.zeros(14, int), np.ones(6, int)]
    bins = diagnostics.build_reliability_records(dist, y)
    assert [(each["bin"], each["rows"], each["accuracy"]) for each in bins] == [
        (6, 10, 0.4),
        (9, 10, 1.0),
    ]
    assert get_column(diagnostics.build_retention_records(dist, y), "accuracy")[
        [4, 9]
    ] == pytest.approx([1, 0.7])


def test_distance_is_to_nearest_training_row():
    rng = np.random.default_rng(0)
    x, train_x = 1e4 + rng.standard_normal((16, 3)), 1e4 + rng.standard_normal((30, 3))
    nearest = cdist(x, train_x).min(axis=1)
    bins = diagnostics.build_distance_records(x, train_x, 2 * nearest)
    assert get_column(bins, "distance") == pytest.approx(
        np.sort(nearest).reshape(8, 2).mean(axis=1)
    )
    assert get_column(bins, "epistemic") == pytest.approx(2 * get_column(bins, "distance"))
