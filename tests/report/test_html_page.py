from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest

import errbar


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.attributes = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data.strip())

    def get_attribute_values(self, *names):
        return [value for name, value in self.attributes if name in names]


@pytest.fixture(scope="module")
def page(edge_case_report_path):
    return ParsedPage(edge_case_report_path)


def test_report_has_all_sections_and_only_internal_links(page, edge_case_report_path):
    ids = page.get_attribute_values("id")
    sections = {"verdict", "calibration", "ensemble_size", "shift", "ood", "attack", "retention"}
    assert sections | {"fidelity", "timing", "reproduce"} <= set(ids)
    assert len(ids) == len(set(ids))
    links = set(page.get_attribute_values("href", "xlink:href", "src")) - {"data:,"}
    assert links <= {f"#{name}" for name in ids}
    assert edge_case_report_path.stat().st_size < 3e6


def test_markup_in_names_is_escaped(page):
    text = " ".join(page.texts)
    assert "script" not in page.tags
    assert "<script>alert(1)</script>" in text
    assert "$a_b$" in page.texts
    assert "Failed: RuntimeError: <b>fit failed</b>" in page.texts
    assert page.texts.count("$x_y$ <i>") > 10  # The label also appears in the plots.


def test_report_states_nonconvergence_mismatches_and_skipped_stages(page):
    text = " ".join(page.texts)
    assert "The reference has not converged" in text
    assert "$x_y$ <i> (cannot take the shared prior)" in text
    assert "broken failed on split 0 (fit)" in text
    assert "ridge†" in page.texts
    assert "map†" not in page.texts
    assert "Skipped, for lack of gradients: FGSM and PGD attacks of ridge." in page.texts


def test_classification_report_has_reliability_diagrams_and_preserves_rc_params(tmp_path):
    X = np.random.default_rng(0).standard_normal((60, 2))
    result = errbar.compare(X, X[:, 0] > 0, "laplace:epochs=20", splits=1, hidden_layer_sizes=4)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        result.to_html(tmp_path / "classes.html")
        assert matplotlib.rcParams["font.size"] == 30
    assert "reliability, laplace:epochs=20" in ParsedPage(
        tmp_path / "classes.html"
    ).get_attribute_values("aria-label")


def test_report_omits_study_sections_when_study_is_disabled(tmp_path):
    X = np.random.default_rng(0).standard_normal((30, 2))
    errbar.compare(X, X[:, 0], "pbp:epochs=2", study=False).to_html(tmp_path / "short.html")
    ids = ParsedPage(tmp_path / "short.html").get_attribute_values("id")
    assert "verdict" in ids
    assert "attack" not in ids
