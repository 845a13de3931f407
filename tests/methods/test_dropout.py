import numpy as np
import pytest

import errbar
from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.errors import ErrbarError
from errbar.methods.base import ModelConfig
from errbar.methods.registry import resolve_method


def make_linear_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2)) @ [[1.0, 0.8], [0.0, 0.6]]
    return ArrayData.from_arrays(x, x[:, 0] + 0.3 * rng.normal(size=200))


def fit_posterior(method, rows, **config):
    return resolve_method(method).fit_table(rows, ModelConfig(**config), np.random.default_rng(0))


@pytest.mark.parametrize("batch_size", [32, 200])
def test_input_dropout_of_a_linear_model_is_ridge_regression(batch_size):
    """The expected loss adds rate / (1 − rate) · diag(XᵀX) to XᵀX (Srivastava et al., 2014)."""
    rows = make_linear_rows()
    settings = f"rate=0.2:samples=20000:learning_rate=0.02:batch_size={batch_size}:validation=false"
    posterior = fit_posterior(f"dropout:preset=paper:{settings}", rows, hidden_layer_sizes=())
    design = np.column_stack([rows.x, np.ones(200)])
    gram = design.T @ design
    expected = np.linalg.solve(gram + np.diag(gram.diagonal() * [0.25, 0.25, 0]), design.T @ rows.y)
    np.testing.assert_allclose(posterior.weight_mean, expected[:, 0], atol=0.02)
    np.testing.assert_allclose(posterior.weight_std[:2], 0.5 * abs(expected[:2, 0]), atol=0.015)
    assert type(posterior.network) is Perceptron


def test_paper_preset_selects_the_noise_on_validation_rows():
    posterior = fit_posterior("dropout:preset=paper", make_linear_rows())
    assert posterior.diagnostics == {"rate": 0.05}
    assert posterior.noise_scale == pytest.approx(0.3, rel=0.25)
    assert posterior.history["epoch"][-1] == 400


@pytest.mark.parametrize("settings", ["", ":drop_inputs=true", ":evidence_tuning=false"])
def test_history_records_a_decreasing_loss(settings):
    history = fit_posterior(f"dropout:epochs=30{settings}", make_linear_rows()).history
    assert list(history) == ["epoch", "loss"]
    assert history["epoch"].tolist() == list(range(1, 31))
    assert history["loss"][-1] < history["loss"][0] - 0.2


def test_paper_model_survives_saving(tmp_path):
    rows = make_linear_rows()
    model = errbar.BayesianRegressor("dropout:preset=paper:epochs=3").fit(rows.x, rows.y[:, 0])
    model.save(tmp_path / "model")
    loaded = errbar.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(rows.x), model.predict(rows.x))
    np.testing.assert_equal(loaded.posterior_.history, model.posterior_.history)


def test_prior_std_is_not_a_setting():
    assert errbar.Dropout().with_prior_std(1.0) is None
    with pytest.raises(ErrbarError, match="no setting 'prior_std'"):
        resolve_method("dropout:prior_std=1")
    with pytest.raises(TypeError, match="prior_std"):
        errbar.Dropout(prior_std=1.0)
