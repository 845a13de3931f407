from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scoringrules
from scipy import stats
from sklearn import metrics
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.impute import SimpleImputer
from sklearn.linear_model import BayesianRidge, LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import errbar
from errbar.evaluation.scipy_predictive import ScipyPredictive


class LogNormalRegressor(BaseEstimator):
    """An estimator with NGBoost's interface: `pred_dist` returns an object with scipy's methods."""

    def fit(self, X, y):
        self.model_ = LinearRegression().fit(X, np.log(y))
        self.sigma_ = np.std(np.log(y) - self.model_.predict(X))
        return self

    def predict(self, X):
        return self.pred_dist(X).mean()

    def pred_dist(self, X):
        dist = stats.lognorm(self.sigma_, scale=np.exp(self.model_.predict(X)))
        names = ("logpdf", "cdf", "ppf", "mean", "std")
        return SimpleNamespace(**{name: getattr(dist, name) for name in names})


def make_table(row_count=100):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.standard_normal((row_count, 2)) * [1, 100], columns=["dose", "weight"])
    return X, 20 + 3 * X["dose"] + rng.standard_normal(row_count)


def compare(X, y, methods, **options):
    defaults = {"splits": 2, "hidden_layer_sizes": 8, "study": False, "n_jobs": 1}
    return errbar.compare(X, y, methods, **defaults | options)


def compare_on_last_fifth(X, y, methods, **options):
    return compare(X, y, methods, splits=1, times=np.arange(len(y)), **options)


@pytest.mark.parametrize(
    "estimator",
    [
        BayesianRidge(),
        make_pipeline(StandardScaler(), BayesianRidge()),
        GaussianProcessRegressor(kernels.RBF(50) + kernels.WhiteKernel(0.3), optimizer=None),
    ],
)
def test_return_std_scores_match_independent_fit(estimator):
    X, y = make_table()
    scores = compare_on_last_fifth(X, y, [estimator]).scores.iloc[0]
    assert not hasattr(estimator, "n_features_in_")
    mean, std = estimator.fit(X[:80], y[:80]).predict(X[80:], return_std=True)
    y_test = y[80:].to_numpy()
    brier = metrics.brier_score_loss(
        y_test > y[:80].median(), stats.norm.sf(y[:80].median(), mean, std)
    )
    assert scores["nll"] == pytest.approx(-stats.norm.logpdf(y_test, mean, std).mean())
    assert scores["crps"] == pytest.approx(scoringrules.crps_normal(y_test, mean, std).mean(), 1e-3)
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(y_test, mean))
    assert scores["coverage"] == np.mean(abs(y_test - mean) < 1.6449 * std)
    assert scores["brier"] == pytest.approx(brier)


def test_pred_dist_is_found_in_pipelines_searches_and_function_results():
    X, y = make_table()
    pipeline = make_pipeline(StandardScaler(), LogNormalRegressor())
    search = GridSearchCV(pipeline, {}, scoring=lambda *_: 0, cv=2)
    expected = -LogNormalRegressor().fit(X[:80], y[:80]).pred_dist(X[80:]).logpdf(y[80:]).mean()
    result = compare_on_last_fifth(X, y, {"a": LogNormalRegressor(), "b": pipeline, "c": search})
    assert list(result.scores["nll"]) == pytest.approx([expected] * 3)
    result = compare_on_last_fifth(X, y, [lambda X, y: LogNormalRegressor().fit(X, y)], study=True)
    assert result.failures.empty
    assert list(result.scores["nll"]) == pytest.approx([expected])


def test_crps_of_skewed_distribution_matches_closed_form():
    y, sigma = np.array([0.2, 1.0, 9.0]), np.array([0.3, 1.0, 0.7])
    actual = ScipyPredictive(stats.lognorm(sigma)).crps(y)
    assert actual == pytest.approx(scoringrules.crps_lognormal(y, 0.0, sigma), rel=1e-3)


def test_multiple_targets_have_joint_nll():
    X, y = make_table()
    Y = np.column_stack([y, X["weight"] + y])
    estimator = GaussianProcessRegressor(kernels.WhiteKernel(), optimizer=None, normalize_y=True)
    result = compare_on_last_fifth(X, Y, [estimator], study=True)
    expected = -stats.norm.logpdf(Y[80:], Y[:80].mean(axis=0), Y[:80].std(axis=0)).sum(axis=1)
    assert result.failures.empty
    assert result.scores["nll"][0] == pytest.approx(expected.mean())


def test_string_labels_absent_classes_and_zero_probabilities_match_log_loss():
    X, y = make_table()
    labels = np.where(y > 20, "well", "poor").astype(object)
    labels[-3:] = "absent"
    forest = RandomForestClassifier(3, random_state=0)
    methods = [forest, errbar.BayesianClassifier("map:epochs=20")]
    result = compare_on_last_fifth(X, labels, methods, study=True)
    probs = np.pad(forest.fit(X[:80], labels[:80]).predict_proba(X[80:]), [(0, 0), (1, 0)])
    assert result.failures.empty
    assert result.methods == ("RandomForestClassifier", "BayesianClassifier")
    assert result.scores["nll"][0] == pytest.approx(metrics.log_loss(labels[80:], probs))
    assert result.scores["accuracy"][0] == forest.score(X[80:], labels[80:])
    assert np.isfinite(result.scores["nll"][1])


def test_classifier_implies_classification_and_is_seeded():
    X, y = make_table()
    runs = [compare(X, np.digitize(y, [18, 22]), [RandomForestClassifier(3)]) for _ in range(2)]
    assert runs[0].has_classes
    assert list(runs[0].scores["nll"]) == list(runs[1].scores["nll"])


def test_only_estimators_that_reject_the_table_get_encoded_features():
    X, y = make_table()
    X["site"] = pd.Categorical(np.resize(["north", "south", "west"], len(X)))
    y += 10 * (X["site"] == "south")
    X["leak"], X.loc[[3, 90], "weight"] = y, np.nan
    columns = make_column_transformer((OneHotEncoder(), ["site"]), remainder=SimpleImputer())
    methods = {
        "numbers": make_pipeline(StandardScaler(), BayesianRidge()),
        "frames": make_pipeline(columns, BayesianRidge()),
    }
    result = compare(X, y, methods, drop=["leak"], study=True)
    assert result.failures.empty
    assert result.settings["encoded_inputs"] == ["numbers"]
    assert result.ranking["rmse"].between(0.7, 1.4).all()  # The noise std is 1.
    # Noise that is decoded into the table has the effect of the same noise on the features.
    shifted = result.shift.query("severity == 3").groupby("method")["rmse"].mean()
    assert shifted["frames"] == pytest.approx(shifted["numbers"], rel=0.05)
    assert shifted["frames"] == pytest.approx(3 * 3, rel=0.3)


def test_study_skips_only_what_needs_samples_or_gradients():
    own = errbar.BayesianRegressor("laplace:epochs=20", hidden_layer_sizes=4)
    result = compare(*make_table(), {"mine": BayesianRidge(), "own": own, "map": "map"}, study=True)
    assert result.failures.empty
    assert result.skipped.query("split == 0").drop(columns="split").to_numpy().tolist() == [
        ["mine", "ensemble size", "posterior samples"],
        ["mine", "FGSM and PGD attacks", "gradients"],
        ["mine", "OOD detection", "posterior samples"],
    ]
    assert "mine skipped ensemble size" in result.verdict
    assert set(result.ensemble_size["method"]) == {"own", "map"}
    assert set(result.attack.query("method == 'mine'")["attack"]) == {"transfer"}
    assert set(result.attack.query("method == 'own'")["attack"]) == {"transfer", "fgsm", "pgd"}
    assert result.ood.query("method == 'mine'")["coverage"].min() > 0.7
    assert result.settings["own_architecture"] == ["mine", "own"]


def test_report_renders_with_only_external_estimators(tmp_path):
    result = compare(*make_table(), [BayesianRidge()], study=True, members=5, splits=1)
    result.to_html(tmp_path / "report.html")
    assert "BayesianRidge skipped members, ensemble size" in (tmp_path / "report.html").read_text(
        "utf-8"
    )
    assert "nan" not in result.verdict


def test_estimator_without_distribution_fails_alone():
    result = compare(*make_table(), [LinearRegression(), BayesianRidge()])
    assert "return_std=True" in result.ranking.loc["LinearRegression", "error"]
    assert np.isfinite(result.ranking.loc["BayesianRidge", "nll"])
    with pytest.raises(errbar.ErrbarError, match="Pass an instance"):
        compare(*make_table(), [BayesianRidge])
