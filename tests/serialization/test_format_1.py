import json

import numpy as np
import pytest
from format_1 import cases

import errbar

EXPECTED = json.loads((cases.DIRECTORY / "expected.json").read_text())


def assert_predicts_as_released(dist, name):
    actual = cases.summarize_predictions(dist)
    np.testing.assert_allclose(actual, EXPECTED[name], rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("name", cases.TABLE_CASES)
def test_table_model_predicts_as_released_before_and_after_saving_again(name, tmp_path):
    model = errbar.load(cases.DIRECTORY / f"table-{name}.safetensors")
    model.save(tmp_path / "model")
    for loaded in (model, errbar.load(tmp_path / "model")):
        assert_predicts_as_released(loaded.predict_dist(cases.make_query_table()), f"table-{name}")
    assert len(model.sample_networks(2).predict(cases.make_query_table())) == 2


def test_model_from_the_command_keeps_its_parse_options_and_merged_labels():
    model = errbar.load(cases.DIRECTORY / "command.safetensors")
    assert_predicts_as_released(model.predict_dist(cases.make_text_table()[:8]), "command")


@pytest.mark.parametrize("name", ["pbp", "laplace-last-layer"])
def test_partial_fit_continues_a_released_model(name):
    model, (X, targets) = (
        errbar.load(cases.DIRECTORY / f"table-{name}.safetensors"),
        cases.make_table(),
    )
    new_rows = slice(cases.TRAIN_ROW_COUNT, None)
    score_before = model.score(X[new_rows], targets["linear"][new_rows])
    model.partial_fit(X[new_rows], targets["linear"][new_rows])
    assert model.score(X[new_rows], targets["linear"][new_rows]) > score_before


@pytest.mark.parametrize("name", cases.MODULE_CASES)
def test_module_posterior_predicts_as_released_before_and_after_saving_again(name, tmp_path):
    ebt = pytest.importorskip("errbar.torch", exc_type=ImportError)
    net, x, _ = cases.make_module_case(*cases.MODULE_CASES[name][1:3])
    posterior = ebt.load(cases.DIRECTORY / f"module-{name}.safetensors", net)
    posterior.save(tmp_path / "posterior")
    for loaded in (posterior, ebt.load(tmp_path / "posterior", net)):
        assert_predicts_as_released(loaded.predict_dist(x[:4]), f"module-{name}")
    assert len(posterior.sample_networks(2)) == 2
