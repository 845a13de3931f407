import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import BayesianRidge

import errbar


@pytest.fixture(scope="session")
def edge_case_results():
    """A comparison with HTML and mathtext in names, a long label, a large target and a failure."""

    class FailingMethod(errbar.MAP):
        def fit(self, *arguments):
            raise RuntimeError("<b>fit failed</b>")

    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.standard_normal((120, 2)), columns=["<script>alert(1)</script>", "濃度"])
    y = pd.Series(1e6 + X.to_numpy() @ [30, 10] + rng.standard_normal(120), name="$a_b$")
    methods = {
        "map": "map",
        "$x_y$ <i>": "pbp:epochs=5",
        "renyi:alpha=0:epochs=30:batch_size=32": "renyi:alpha=0:epochs=30:batch_size=32",
        "broken": FailingMethod(),
        "ridge": BayesianRidge(),
    }
    return errbar.compare(
        X, y, methods, splits=2, hidden_layer_sizes=8, reference="hmc:warmup=10:samples=8", n_jobs=1
    )


@pytest.fixture(scope="session")
def edge_case_report_path(edge_case_results, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    edge_case_results.to_html(path)
    return path
