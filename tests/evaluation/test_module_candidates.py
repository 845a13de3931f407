"""The study on posteriors from errbar.torch."""

import numpy as np
import pytest

import errbar

torch = pytest.importorskip("torch")
ebt = pytest.importorskip("errbar.torch")
nn = torch.nn


def sample_rows(count, *shape, seed=0):
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))


def train_module(build, X, y, loss=nn.functional.cross_entropy):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = build()
    optimizer = torch.optim.Adam(net.parameters(), 0.05, weight_decay=1e-3)
    for _ in range(40):
        optimizer.zero_grad()
        loss(net(**X) if isinstance(X, dict) else net(X), y).backward()
        optimizer.step()
    return net


def test_fitted_image_classifiers_are_evaluated_on_held_out_rows(tmp_path):
    X = sample_rows(150, 1, 4, 4)
    y = (X[:, 0, :2].mean(dim=(1, 2)) > 0).long()
    net = train_module(
        lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2)),
        X[:100],
        y[:100],
    )
    posteriors = {
        subset: ebt.fit(net, (X[:100], y[:100]), subset=subset, random_state=0)
        for subset in ("all", "last-layer")
    }
    result = errbar.compare(
        X[100:], y[100:], posteriors, splits=2, unseen=9 * sample_rows(20, 1, 4, 4)
    )
    assert result.failures.empty
    assert result.splits["test_rows"].sum() == 50
    expected = -posteriors["all"].predict_dist(X[100:]).log_prob(y[100:].numpy()).mean()
    assert result.ranking.loc["all", "nll"] == pytest.approx(expected, rel=1e-4)
    accuracy = result.attack.groupby(["attack", "epsilon"])["accuracy"].mean().unstack()
    assert list(accuracy.index) == ["fgsm", "pgd", "transfer"]
    assert (accuracy[1.0] < accuracy[0.0] - 0.4).all()
    assert set(result.ood["kind"]) == {"given"}
    result.to_html(tmp_path / "report.html")
    assert "On the provided inputs" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_fitting_function_is_called_for_split_tail_and_gap():
    X = sample_rows(100, 2) * torch.tensor([1.0, 100.0])
    y, sizes = 2 * X[:, :1] + 0.1 * sample_rows(100, 1, seed=1), []

    def fit_linear(X, y):
        sizes.append(len(X))
        net = train_module(lambda: nn.Linear(2, 1), X, y, nn.functional.mse_loss)
        return ebt.fit(net, (X, y), "laplace:epochs=100", "gaussian", random_state=0)

    result = errbar.compare(X, y, [fit_linear], splits=1)
    assert result.failures.empty
    assert sizes[0] == 80 > sizes[1] > sizes[2]
    assert result.ood[["method", "kind", "feature"]].to_numpy().tolist() == [
        ["fit_linear", "tail", "x0"],
        ["fit_linear", "gap", "x0"],
    ]
    # The slope is 2, so the error is twice the first input's standard deviation.
    rmse = result.attack.query("attack == 'fgsm'").set_index("epsilon")["rmse"]
    assert rmse[1.0] == pytest.approx(2 * float(X[:, 0].std()), rel=0.2)


def test_indices_in_a_dict_are_scored_but_never_perturbed():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(10, 4), nn.Linear(4, 2)

        def forward(self, tokens):
            return self.head(self.words(tokens).mean(dim=1))

    tokens = torch.from_numpy(np.random.default_rng(0).integers(0, 10, (40, 3)))
    X, y = {"tokens": tokens}, torch.stack([(tokens == n).any(dim=1) for n in (1, 2)], 1).float()
    net = train_module(Tagger, X, y, nn.functional.binary_cross_entropy_with_logits)
    posterior = ebt.fit(net, (X, y), likelihood="bernoulli", random_state=0)
    result = errbar.compare(X, y, [posterior], splits=2)
    assert result.failures.empty
    assert result.methods == ("laplace",)
    assert result.scores["accuracy"].min() > 0.8
    assert len(result.ensemble_size) == 14
    assert result.shift.empty
    with pytest.raises(errbar.ErrbarError, match="not a mix"):
        errbar.compare(X, y, [posterior, "map"])
