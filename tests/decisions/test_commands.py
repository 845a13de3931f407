import io
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from layout_checks import FIND_LAYOUT_ERRORS, OFFLINE_FLAGS
from matplotlib.figure import Figure

import errbar
from errbar.cli import main

MARKUP_NAME = "<script>alert(1)</script> $a_b$ 濃度 and a long suffix"


@pytest.fixture
def run(regressor, mixed_table, tmp_path, monkeypatch, capsys):
    """Run a command line beside `model` and data.csv; return its table, or its error."""
    monkeypatch.chdir(tmp_path)
    regressor.save("model")
    pd.concat(mixed_table, axis=1).assign(code="007").to_csv("data.csv", index=False)

    def run_command(line, status=0):
        assert main(line.split()) == status
        output = capsys.readouterr()
        return output.err if status else pd.read_csv(io.StringIO(output.out), dtype={"code": str})

    return run_command


@pytest.fixture(scope="module", params=["regression", "classification"])
def page_path(request, mixed_table, tmp_path_factory):
    """The page of a model with markup in its column names, levels and classes."""
    (X, y), directory = mixed_table, tmp_path_factory.mktemp("page")
    levels = {"Ayr": "<b>Ayr</b>", "Bath": r"$\frac$", "York": "W" * 30}
    table = X[["day", "dose"]].assign(**{MARKUP_NAME: X["town"].map(levels)})
    is_regression = request.param == "regression"
    table["<i>y</i>"] = 1e6 + y if is_regression else pd.cut(y, 3, labels=["<u>", "$x$", "c"])
    data, model, page = (str(directory / name) for name in ("data.csv", "model", "page.html"))
    table.to_csv(data, index=False)
    fit = ["--method", "langevin:epochs=20", "--hidden", "4", "--jobs", "1", "--out", model]
    assert main(["fit", data, "--target", "<i>y</i>", *fit]) == 0
    assert main(["explain", model, data, "--out", page, "--jobs", "1"]) == 0
    return Path(page)


def test_explain_prints_the_importance(run, regressor, mixed_table):
    actual = run("explain model data.csv --effects 1 --level 0.8 --jobs 1")
    expected = regressor.compute_importance(*mixed_table, level=0.8)
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4, check_dtype=False)
    assert Path("explanation.html").read_text("utf-8").count("<figure>") == 2


def test_page_escapes_all_text(page_path):
    page = page_path.read_text("utf-8")
    assert not [tag for tag in ("<script", "<i>", "<u>", "<b>Ayr", "https:") if tag in page]
    assert "&lt;script&gt;alert(1)&lt;/script&gt; $a_b$ 濃度" in page
    assert r">$\frac$</text>" in page


@pytest.mark.browser
def test_page_renders_offline_without_clipping(page_path):
    from playwright.sync_api import expect, sync_playwright

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        page, events = browser.new_page(), []
        for event in ("request", "console", "dialog", "pageerror"):
            page.on(event, lambda payload: events.append(payload))
        page.goto(page_path.as_uri())
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(FIND_LAYOUT_ERRORS) == [], f"at {width} pixels"
        expect(page.locator("h1")).to_contain_text("<i>y</i>")
        expect(page.locator("table")).to_contain_text(MARKUP_NAME)
        assert [event.url for event in events] == [page_path.as_uri()]
        browser.close()


def test_plots_draw_the_tables(regressor, classifier, mixed_table):
    X, axes = mixed_table[0], Figure().subplots(3)
    importance, effect = regressor.compute_importance(*mixed_table), regressor.compute_effect(X, 0)
    errbar.plots.importance(importance, ax=axes[0])
    assert [text.get_text() for text in axes[0].get_yticklabels()] == list(importance["feature"])
    np.testing.assert_array_equal(axes[0].lines[-1].get_xdata(), importance["importance"])
    errbar.plots.effect(effect, ax=axes[1])
    np.testing.assert_array_equal(axes[1].lines[0].get_xydata(), effect[["value", "mean"]])
    assert (axes[1].get_xlabel(), axes[1].get_ylabel()) == ("dose", "Mean of response")
    errbar.plots.effect(classifier[0].compute_effect(X, "town"), ax=axes[2])
    assert [text.get_text() for text in axes[2].get_legend().texts] == ["low", "middle", "top"]
    with pytest.raises(errbar.ErrbarError, match="compute_effect"):
        errbar.plots.effect(importance)


def test_suggest_matches_the_estimator(run, regressor, mixed_table):
    line = "suggest model --count 2 --objective minimize --bounds dose=1,2 --bounds town=York"
    expected = regressor.suggest_experiments(2, "minimize", bounds={"dose": (1, 2), "town": "York"})
    assert run(line)["mean"].tolist() == pytest.approx(expected["mean"])
    actual = run("suggest model --candidates data.csv")
    expected = regressor.suggest_experiments(candidates=mixed_table[0])
    assert actual["dose"].tolist() == pytest.approx(expected["dose"])
    assert list(actual)[5:8] == ["response", "code", "mean"]
    assert set(actual["code"]) == {"007"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain model data.csv --out data.csv", "same file"),
        ("explain model data.csv --target yield", "no column 'yield'"),
        ("explain model data.csv --effects -1", "--effects"),
        ("suggest model --bounds dose", "COLUMN=LOW,HIGH"),
        ("suggest model --bounds dose=2,1", "--bounds for 'dose'"),
        ("suggest model --candidates data.csv --count 999", "--count is 999"),
        ("suggest model --candidates absent.csv", "no such file"),
    ],
)
def test_invalid_input_gives_one_line(run, line, message):
    (error,) = run(line, status=1).splitlines()
    assert message in error
