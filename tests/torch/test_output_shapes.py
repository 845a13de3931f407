"""Outputs for each pixel, token, time step or node; missing, one-hot and soft targets."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import errbar.torch as ebt
from errbar import ErrbarError, scores
from errbar.backends.torch.runner import ModuleRunner
from errbar.likelihoods.missing import compute_masked_log_prob
from errbar.likelihoods.registry import LIKELIHOODS
from errbar.torch.fitting import prepare_fit
from errbar.training.selection import sample_rows

FIXED_PRIOR = "laplace:preset=paper:prior_precision=2"


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(4, 5), nn.Linear(5, 3)

    def forward(self, x, edge_index):
        x = self.hidden(x).tanh()
        return self.head(x.index_add(0, edge_index[0], x[edge_index[1]]))


def build_segmentation():
    net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 3, 1))
    x = torch.randn(12, 1, 3, 3)  # The classes, the height and the width have the same size.
    y = (x[:, 0] + 1.5).clamp(0, 2).long()
    return net, x, y.masked_fill(torch.rand(y.shape) < 0.2, -100)


def build_tagger():
    x = torch.randint(6, (12, 5))
    return nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 3)), x, x % 3


def build_forecaster():
    x = torch.randn(12, 4, 3)
    y = 50 + x[..., :2] * torch.tensor([1, 10]) + 0.1 * torch.randn(12, 4, 2)
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    return net, x, y.masked_fill(torch.rand(y.shape) < 0.2, torch.nan)


def build_depth_model():
    x = torch.randn(12, 2, 3, 4)
    return nn.Conv2d(2, 2, 1), x, 3 * x + torch.randn_like(x)


def build_graph():
    x, edges = torch.randn(60, 4), torch.randint(60, (2, 30))
    y = x[:, :3].argmax(1)
    y[::3] = -100
    return GraphNetwork(), (x, edges), y


BUILDERS = [build_segmentation, build_tagger, build_forecaster, build_depth_model, build_graph]


def call_module(net, x):
    return net(*x) if isinstance(x, tuple) else net(x)


@pytest.mark.parametrize("build", BUILDERS)
def test_prediction_has_the_module_axes_and_survives_saving(build, tmp_path):
    net, x, y = build()
    posterior = ebt.fit(net, (x, y), "laplace:prior_precision=1e9", random_state=0)
    dist, outputs = posterior.predict_dist(x), call_module(net, x).detach()
    if y.is_floating_point():
        np.testing.assert_allclose(dist.mean, outputs, atol=1e-4)
        assert dist.epistemic_std.shape == dist.interval(0.9)[0].shape == y.shape
        assert dist.sample(7, 0).shape == posterior(x).sample((7,)).shape == (7, *y.shape)
        np.testing.assert_allclose(posterior(x).stddev, dist.std, rtol=1e-4)
        assert dist.sf(50.0).shape == y.shape
        assert (np.isnan(dist.log_prob(y)) == y.isnan().numpy()).all()
    else:
        logits = outputs.movedim(-1, 1) if build is build_tagger else outputs
        probs = logits.softmax(1).movedim(1, -1 if build is build_tagger else 1)
        np.testing.assert_allclose(dist.probs, probs, atol=1e-3)
        assert dist.epistemic.shape == dist.label.shape == posterior(x).batch_shape == y.shape
        assert scores.score(dist, y)["nll"] == pytest.approx(
            F.cross_entropy(logits, y).item(), 1e-3
        )
    calibrated = posterior.calibrate(x, y)
    calibrated.save(tmp_path / "posterior.safetensors")
    loaded = ebt.load(tmp_path / "posterior.safetensors", net).predict_dist(x)
    np.testing.assert_allclose(loaded.mean, calibrated.predict_dist(x).mean, rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "method"),
    [
        (build_forecaster, "map:epochs=100"),
        (build_forecaster, "langevin:epochs=60:chains=1"),
        (build_forecaster, "swag:epochs=60:draws=4"),
        (build_segmentation, "pvi:epochs=40"),
        (build_segmentation, "ivon:epochs=40:draws=4"),
        (build_segmentation, "ensemble:epochs=40:members=2"),
        (build_graph, "renyi:epochs=30:samples=2"),
        (build_graph, "laplace:epochs=40"),
    ],
)
def test_every_method_learns_position_outputs(build, method):
    net, x, y = build()
    dist = ebt.fit(net, (x, y), method, random_state=0).predict_dist(x)
    outputs, y = call_module(net, x).detach(), y.numpy()
    if build is build_forecaster:
        assert np.nanmean((dist.mean - y) ** 2) < np.nanmean((np.nanmean(y, (0, 1)) - y) ** 2)
    else:
        initial_nll = F.cross_entropy(outputs, torch.from_numpy(y))
        assert -dist.log_prob(y)[y >= 0].mean() < initial_nll


@pytest.mark.parametrize("method", [FIXED_PRIOR, f"{FIXED_PRIOR}:curvature=full"])
@pytest.mark.parametrize("missing", [-100, 255, torch.nan])
def test_ignored_rows_equal_dropped_rows(method, missing):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
    x = torch.randn(30, 3)
    y = x.argmax(1)
    marked = torch.where(torch.arange(30) < 10, missing, y)
    options = {"ignore_index": 255} if missing == 255 else {}
    actual = ebt.fit(net, (x, marked), method, **options).moments()
    torch.testing.assert_close(actual, ebt.fit(net, (x[10:], y[10:]), method).moments())


def test_padding_does_not_change_the_posterior():
    net, x, y = build_tagger()
    padded = F.pad(x, (0, 4)), F.pad(y, (0, 4), value=-100)
    actual, expected = (ebt.fit(net, data, FIXED_PRIOR).moments() for data in (padded, (x, y)))
    torch.testing.assert_close(actual, expected)


def test_ignore_index_is_a_valid_regression_target():
    x = torch.randn(20, 1)
    y = torch.arange(-110, -90)
    posterior = ebt.fit(nn.Linear(1, 1), (x, y))
    assert posterior.posterior.row_count == 20


def test_each_target_has_the_posterior_of_its_own_rows():
    x, y, net = torch.randn(40, 3), torch.randn(40, 2), nn.Linear(3, 2)
    y[:25, 0], y[30:, 1] = torch.nan, torch.nan
    posterior = ebt.fit(net, (x, y), f"{FIXED_PRIOR}:curvature=full:noise=0.5")
    features = F.pad(x, (0, 1), value=1.0)
    for target, rows in enumerate([features[25:], features[:30]]):
        covariance = torch.linalg.inv(rows.T @ rows / 0.25 + 2 * torch.eye(4))
        expected = (features @ covariance * features).sum(1).sqrt()
        np.testing.assert_allclose(
            posterior.predict_dist(x).epistemic_std[:, target], expected, 1e-4
        )


def test_noise_is_estimated_from_observed_targets_only():
    x, net = torch.randn(600, 3), nn.Linear(3, 2)
    y = net(x).detach() + torch.tensor([0.05, 0.2]) * torch.randn(600, 2)
    y[:400, 0] = torch.nan
    dist = ebt.fit(net, (x, y), random_state=0).predict_dist(x)
    np.testing.assert_allclose(dist.aleatoric_std[0], [0.05, 0.2], rtol=0.15)


@pytest.mark.parametrize(
    "name", ["gaussian", "heteroscedastic", "student-t", "mixture", "bernoulli"]
)
def test_masked_log_prob_sums_the_observed_targets(name):
    likelihood = LIKELIHOODS[name](3)
    outputs = torch.randn(2, 5, likelihood.output_count)
    y, noise = torch.rand(5, 3), torch.randn(2, likelihood.noise_parameter_count)
    is_missing = torch.rand(5, 3) < 0.5
    parts = (y.masked_fill(mask, torch.nan) for mask in (is_missing, ~is_missing))
    total = sum(compute_masked_log_prob(likelihood, outputs, part, noise) for part in parts)
    torch.testing.assert_close(total, likelihood.log_prob(outputs, y, noise))


@pytest.mark.parametrize("likelihood", ["auto", "categorical"])
def test_one_hot_labels_equal_class_indices(likelihood):
    net, x, y = build_tagger()
    actual, expected = (
        ebt.fit(net, (x, labels), "map:epochs=3", likelihood, random_state=0).predict_dist(x)
        for labels in (F.one_hot(y).float(), y)
    )
    np.testing.assert_allclose(actual.probs, expected.probs)
    assert scores.nll(actual, F.one_hot(y)) == scores.nll(expected, y)


def test_soft_labels_are_learned():
    x = torch.randn(200, 2)
    y = (x @ torch.tensor([[1.0, -1, 0], [0, 1, -1]])).softmax(1)
    posterior = ebt.fit(nn.Linear(2, 3), (x, y), "laplace:epochs=20", random_state=0)
    assert abs(posterior.predict_dist(x).probs - y.numpy()).max() < 0.06
    assert posterior.calibrate(x, y).calibration.value == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("convert", [torch.Tensor.bfloat16, partial(torch.round, decimals=2)])
def test_rounded_soft_labels_are_categorical(convert):
    x = torch.randn(200, 10)
    assert "categorical" in repr(ebt.fit(nn.Linear(10, 10), (x, convert(x.softmax(1)))))


def test_torchvision_segmentation_dict_is_read():
    class Segmenter(nn.Conv2d):
        def forward(self, x):
            return {"aux": x, "out": super().forward(x)}

    _, x, y = build_segmentation()
    assert ebt.fit(Segmenter(1, 3, 1), (x, y)).predict_dist(x).probs.shape == (12, 3, 3, 3)


def test_batches_of_different_lengths_are_padded_with_nan():
    net, x, y = build_tagger()
    loader = DataLoader([(x[:6, :3], y[:6, :3]), (x[6:], y[6:])], batch_size=None)
    posterior = ebt.fit(net, loader, random_state=0)
    expected = posterior.predict_dist(x).entropy
    expected[:6, 3:] = np.nan
    np.testing.assert_allclose(posterior.predict_dist(loader).entropy, expected, rtol=1e-5)


def test_generative_model_predicts_the_next_label():
    net, x, y = build_tagger()
    expected = ebt.fit(net, (x[:, :-1], y[:, 1:]), FIXED_PRIOR).moments()
    net.can_generate = lambda: True
    torch.testing.assert_close(ebt.fit(net, (x, y), FIXED_PRIOR).moments(), expected)


def test_tuning_reads_fewer_rows_of_large_outputs():
    x = torch.randn(64, 1, 64, 64)
    rows = prepare_fit(ModuleRunner(nn.Conv2d(1, 1, 1)), (x, x), "auto")[2]
    assert sample_rows(rows, 256, np.random.default_rng(0)).row_count == 16


def test_reshaped_head_learns_targets_of_any_scale(tmp_path):
    net = nn.Sequential(nn.Flatten(), nn.Linear(6, 6), nn.Unflatten(1, (2, 3)))
    x = torch.randn(100, 2, 3)
    y = x * torch.tensor([300, 100, 0.01]) + torch.tensor([1600, 800, 0.1])
    ebt.fit(net, (x, y), "map:epochs=60", random_state=0).save(tmp_path / "posterior.safetensors")
    posterior = ebt.load(tmp_path / "posterior.safetensors", net)
    for mean in (posterior(x).mean, posterior.sample_networks(1)[0](x)):
        assert ((mean - y).square().mean((0, 1)).sqrt() < 0.1 * y.std((0, 1))).all()


def test_class_axis_overrides_the_inferred_axis():
    net, x, y = build_segmentation()
    dist = ebt.fit(net, (x, y), "laplace:prior_precision=1e9", class_axis=2).predict_dist(x)
    np.testing.assert_allclose(dist.probs, net(x).softmax(2).detach(), atol=1e-3)


def test_loader_of_graph_objects_predicts_each_graph():
    class Graph(SimpleNamespace):
        def to_dict(self):
            return vars(self)

    class PooledGraphNetwork(GraphNetwork):
        def forward(self, graph):
            nodes = super().forward(graph.x, graph.edge_index)
            return nodes.new_zeros(2, 3).index_add(0, graph.batch, nodes)

    graphs = [
        Graph(
            x=torch.randn(count, 4),
            edge_index=torch.randint(count, (2, 9)),
            batch=torch.arange(count) % 2,
            y=torch.randint(3, (2,)),
        )
        for count in (5, 8, 6)
    ]
    net, loader = PooledGraphNetwork(), DataLoader(graphs, batch_size=None)
    dist = ebt.fit(net, loader, "laplace:prior_precision=1e9").predict_dist(loader)
    expected = torch.cat([net(graph).softmax(1) for graph in graphs]).detach()
    np.testing.assert_allclose(dist.probs, expected, atol=1e-3)


def test_dense_adjacency_matrix_in_graph_inputs():
    class DenseGraphNetwork(nn.Linear):
        def forward(self, x, adjacency):
            return adjacency @ super().forward(x)

    x, adjacency, net = torch.randn(9, 2), torch.rand(9, 9), DenseGraphNetwork(2, 1)
    graph, method = ebt.GraphInputs((x, adjacency)), f"{FIXED_PRIOR}:curvature=full:noise=1"
    dist = ebt.fit(net, (graph, torch.randn(9)), method).predict_dist(graph)
    with pytest.raises(ErrbarError, match="GraphInputs"):
        ebt.fit(net, ((x, adjacency), torch.randn(9)))
    features = adjacency @ F.pad(x, (0, 1), value=1.0)
    covariance = features @ torch.linalg.inv(features.T @ features + 2 * torch.eye(3)) @ features.T
    np.testing.assert_allclose(dist.epistemic_std**2, covariance.diagonal(), rtol=1e-4)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (torch.zeros(12), {}, "must agree on every axis"),
        (torch.zeros(12, 4), {}, "must agree on every axis"),
        (torch.zeros(12, 5), {"class_axis": 1}, "axis, class_axis=1"),
        (torch.zeros(12, 5), {"class_axis": 0}, "class_axis=0"),
        (torch.zeros(12, 5), {"class_axis": 3}, "class_axis=3"),
        (torch.zeros(12, 5), {"ignore_index": "pad"}, "ignore_index"),
        (torch.full((12, 5), -100), {}, "no values"),
        (torch.full((12, 5), 7), {}, "from 0 to 2.*ignore_index"),
        (torch.full((12, 5), torch.inf), {}, "infinite"),
        (torch.ones(12, 5, 3), {"likelihood": "categorical"}, "sum to 1"),
    ],
)
def test_invalid_targets_are_rejected(y, options, message):
    net, x, _ = build_tagger()
    with pytest.raises(ErrbarError, match=message):
        ebt.fit(net, (x, y), **options)
