import math

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import logsumexp

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.errors import DivergedError, ErrbarError
from errbar.likelihoods.gaussian import Gaussian
from errbar.methods.base import ModelConfig
from errbar.methods.registry import resolve_method
from errbar.methods.variational.bounds import compute_gaussian_kl, compute_renyi_bound
from errbar.methods.variational.state import (
    LOG_STD,
    MEAN,
    PRECISION,
    STD,
    LoopConfig,
    initialize_state,
)
from errbar.training.optimizer import NOISE_PRIOR_PRECISION

ALPHAS = [-math.inf, -2, 0, 0.5, 1, 3, math.inf]


def make_linear_rows(row_count=1000, noise=0.4):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 3))
    x[:, 1] += 0.7 * x[:, 0]
    return ArrayData.from_arrays(x, x @ [0.6, -0.4, 0.2] + 0.3 + noise * rng.normal(size=row_count))


def fit_posterior(method, rows, hidden=(), seed=0):
    return resolve_method(method).fit_table(
        rows, ModelConfig(hidden_layer_sizes=hidden), np.random.default_rng(seed)
    )


def solve_mean_field(posterior, rows, prior_precision=1.0, kl_weight=1.0):
    """Return the optimal mean-field Gaussian of a linear model, at the fitted noise."""
    design = np.column_stack([rows.x, np.ones(rows.row_count)])
    variance = kl_weight * float(Gaussian().to_scale(posterior.mean[-1:])[0]) ** 2
    precision = design.T @ design / variance + prior_precision * np.eye(4)
    mean = np.linalg.solve(precision, design.T @ rows.y[:, 0] / variance)
    return mean, np.diag(precision) ** -0.5


def make_nonlinear_rows(row_count, noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 3))
    return ArrayData.from_arrays(
        x, np.sin(x[:, 0]) + 0.5 * x[:, 1] + noise * rng.normal(size=row_count)
    )


def solve_linear_posterior(rows, noise, prior_std):
    """Return the exact posterior's mean and precision matrix, and the log marginal likelihood."""
    design, y = np.column_stack([rows.x, np.ones(rows.row_count)]), rows.y[:, 0]
    precision = design.T @ design / noise**2 + np.eye(4) / prior_std**2
    covariance = prior_std**2 * design @ design.T + noise**2 * np.eye(rows.row_count)
    log_evidence = stats.multivariate_normal(cov=covariance).logpdf(y)
    return np.linalg.solve(precision, design.T @ y / noise**2), precision, log_evidence


def run_steps(method, objective, state, weight_count, step_count, rate, kl_weight=1.0):
    """Run the training loop of `method` on `state`, and return the mean of the estimated bounds."""
    config = LoopConfig(
        weight_count=weight_count,
        parameter_count=weight_count + 1,
        step_count=step_count,
        peak_rate=rate,
        decay_step_count=step_count,
        kl_weight=kl_weight,
        max_log_ratio=math.inf,
        warmup_step_count=1.0,
        steps_per_record=step_count,
    )
    loop, *arguments = resolve_method(method).resolve_preset()._get_loop()
    history = np.zeros(1)
    objective.run(loop, 0, step_count, state, config, history, *arguments)
    return history[0]


def test_kl_matches_its_integral():
    q, prior = stats.norm(0.7, 0.3), stats.norm(-0.2, 1.5)
    expected = integrate.quad(lambda t: q.pdf(t) * (q.logpdf(t) - prior.logpdf(t)), -4, 5)[0]
    assert compute_gaussian_kl(np.array(0.7), np.array(0.3), -0.2, 1.5) == pytest.approx(expected)
    assert compute_gaussian_kl(np.ones(1010), np.ones(1010)).sum() == 505


@pytest.mark.parametrize("seed", range(5))
def test_bound_decreases_with_alpha_and_converges_to_the_elbo(seed):
    log_w = np.random.default_rng(seed).normal(-5000, 10.0 ** (seed - 2), 20)
    bounds = [compute_renyi_bound(log_w, alpha) for alpha in ALPHAS]
    assert np.all(np.diff(bounds) <= 0)
    assert (bounds[0], bounds[-1]) == (log_w.max(), log_w.min())
    assert bounds[3] == pytest.approx(2 * (logsumexp(log_w / 2) - math.log(20)), rel=1e-12)
    for alpha in (1 - 1e-12, 1 + 1e-12):
        assert compute_renyi_bound(log_w, alpha) == pytest.approx(log_w.mean(), abs=1e-6)


@pytest.mark.parametrize("alpha", ALPHAS)
def test_bound_is_the_evidence_when_q_is_exact(alpha):
    rng = np.random.default_rng(0)
    y = rng.normal(1, 1, 6)
    q = stats.norm(y.sum() / 7, 7**-0.5)
    theta = q.rvs(9, random_state=rng)
    joint = stats.norm.logpdf(y, theta[:, None]).sum(axis=1) + stats.norm.logpdf(theta)
    evidence = stats.multivariate_normal(cov=np.eye(6) + 1).logpdf(y)
    assert compute_renyi_bound(joint - q.logpdf(theta), alpha) == pytest.approx(evidence)


@pytest.mark.parametrize("batch_size", [10, 64, 200, 1000])
@pytest.mark.parametrize("method", ["pvi", "pvi:train_by=weights", "renyi:alpha=1"])
def test_linear_model_matches_the_exact_mean_field_at_any_batch_size(method, batch_size):
    rows = make_linear_rows()
    posterior = fit_posterior(f"{method}:batch_size={batch_size}", rows)
    mean, std = solve_mean_field(posterior, rows)
    assert posterior.weight_mean == pytest.approx(mean, abs=0.005)
    assert posterior.weight_std == pytest.approx(std, rel=0.15)
    assert Gaussian().to_scale(posterior.mean[-1:]) == pytest.approx(0.4, rel=0.07)


@pytest.mark.parametrize(
    "method",
    [
        "pvi",
        "renyi:alpha=1",
        "pvi:preset=paper",
        "renyi:alpha=1:preset=paper:learning_rate=0.002",
    ],
)
def test_full_batch_with_fixed_noise_recovers_the_mean_field_optimum(method):
    rows = make_linear_rows(40)
    posterior = fit_posterior(f"{method}:noise=0.9:prior_std=0.5:batch_size=40:epochs=6000", rows)
    mean, precision, _ = solve_linear_posterior(rows, noise=0.9, prior_std=0.5)
    std = np.diag(precision) ** -0.5
    # The inputs are correlated, so the optimum differs from the exact marginals.
    assert np.max(np.diag(np.linalg.inv(precision)) ** 0.5 / std) > 1.15
    assert posterior.weight_mean == pytest.approx(mean, abs=0.012)
    assert posterior.weight_std == pytest.approx(std, rel=0.04)
    assert posterior.noise_scale == pytest.approx([0.9], rel=1e-6)


@pytest.mark.parametrize("alpha", [0.5, 2])
def test_estimated_bound_of_a_given_q_matches_its_closed_form(alpha):
    rows, network = make_linear_rows(40), Perceptron(3, (), 1)
    mean, precision, log_evidence = solve_linear_posterior(rows, noise=0.9, prior_std=0.5)
    # A narrow q keeps the estimator's variance finite at α = 2.
    q_std = 0.5 * np.diag(precision) ** -0.5
    q_mean, q_precision = mean + q_std * [1, -1, 0.5, 0], np.diag(q_std**-2)
    # The bound is log p(D) − D_α(q ‖ posterior), with the Rényi divergence of two Gaussians.
    covariance, q_covariance = np.linalg.inv(precision), np.linalg.inv(q_precision)
    mixed = alpha * covariance + (1 - alpha) * q_covariance
    log_dets = [np.linalg.slogdet(matrix)[1] for matrix in (mixed, q_covariance, covariance)]
    divergence = alpha / 2 * (q_mean - mean) @ np.linalg.solve(mixed, q_mean - mean)
    divergence -= np.dot(log_dets, [1, alpha - 1, -alpha]) / (2 * (alpha - 1))

    theta = network.asarray(np.append(q_mean, Gaussian().to_raw_scale(np.array([0.9]))))
    state = initialize_state(network, theta, [0.5])
    state[STD, :4], state[LOG_STD, :4], state[PRECISION, 4] = q_std, np.log(q_std), 0
    objective = network.create_objective(Gaussian(), rows, 40, np.random.default_rng(0))
    method = f"renyi:alpha={alpha}:samples=20000"
    estimate = run_steps(method, objective, state, 4, step_count=5, rate=0.0)
    assert estimate == pytest.approx(log_evidence - divergence, abs=0.03)


@pytest.mark.parametrize(
    ("method", "name", "alpha"),
    [
        ("pvi:batch_size=20", "elbo", 1),
        ("pvi:train_by=weights:kl_weight=0.5", "elbo", 1),
        ("renyi:alpha=1:batch_size=20", "renyi_bound", 1),
        ("renyi:alpha=0.5:batch_size=60:kl_weight=0.5", "renyi_bound", 0.5),
        ("renyi:alpha=2:batch_size=60", "renyi_bound", 2),
    ],
)
def test_history_ends_at_an_independent_estimate_of_the_bound(method, name, alpha):
    rows = make_nonlinear_rows(60, noise=0.3)
    posterior = fit_posterior(f"{method}:epochs=4010:prior=refitted", rows, hidden=(4,))
    assert set(posterior.history) == {"epoch", name}
    assert posterior.history["epoch"][[0, -1]].tolist() == [21, 4010]
    assert len(posterior.history["epoch"]) == len(posterior.history[name]) <= 200

    q = stats.norm(posterior.weight_mean, posterior.weight_std)
    weights = q.rvs((10_000, len(posterior.weight_mean)), np.random.default_rng(1))
    first, second = (block.get_matrix(weights) for block in posterior.network.blocks)
    hidden = np.maximum(first[..., :-1] @ rows.x.T + first[..., -1:], 0)
    outputs = (second[..., :-1] @ hidden + second[..., -1:])[:, 0]
    log_w = stats.norm.logpdf(rows.y.T, outputs, posterior.noise_scale).sum(1)
    log_w -= q.logpdf(weights).sum(1)
    for matrix, std in zip((first, second), posterior.diagnostics["prior_std"], strict=True):
        log_w += stats.norm.logpdf(matrix, 0, std).sum((1, 2))
    expected = compute_renyi_bound(log_w.reshape(10, -1), alpha).mean()
    assert posterior.history[name][-10:].mean() == pytest.approx(expected, abs=1)
    assert posterior.history[name][0] < expected - 10


@pytest.mark.parametrize("method", ["pvi", "renyi"])
def test_default_epistemic_std_falls_with_the_row_count_and_rises_with_the_noise(method):
    x = np.random.default_rng(1).normal(size=(200, 3)).astype(np.float32)

    def compute_epistemic_std(row_count, noise):
        posterior = fit_posterior(method, make_nonlinear_rows(row_count, noise), hidden=(20,))
        return posterior.compute_outputs(x).values.std(axis=0).mean()

    reference = compute_epistemic_std(150, noise=0.5)
    assert compute_epistemic_std(1200, noise=0.5) < 0.75 * reference
    assert compute_epistemic_std(150, noise=0.1) < 0.6 * reference


@pytest.mark.parametrize("method", ["pvi", "renyi:alpha=1"])
def test_prior_std_is_exact_with_hidden_layers(method):
    rows = make_nonlinear_rows(100, noise=0.3)
    rows.x[:, 2] = 0
    posterior = fit_posterior(f"{method}:prior_std=0.4", rows, hidden=(8,))
    # The likelihood ignores the weights of an input that is always 0, so they keep their prior.
    first = posterior.network.blocks[0]
    assert first.get_matrix(posterior.weight_std)[:, 2] == pytest.approx(0.4, rel=0.03)
    assert posterior.diagnostics["kl_weight"] == 1


@pytest.mark.parametrize(("method", "row_count"), [("pvi", 30), ("pvi:epochs=40", 120)])
def test_default_prior_does_not_collapse_with_few_rows_or_steps(method, row_count):
    x = np.random.default_rng(0).normal(size=(500, 4))
    rows = ArrayData.from_arrays(x, np.digitize(x[:, 0] + x[:, 1], [-0.6, 0.6]))
    training, test = rows.take_rows(slice(row_count)), rows.take_rows(slice(row_count, None))
    rng = np.random.default_rng(0)
    posterior = resolve_method(method).fit_table(training, ModelConfig(class_count=3), rng)
    # A collapsed prior predicts the class frequencies, whose log-density is −1.1.
    assert posterior.draw_samples(100, rng).compute_log_density(test.x, test.y).mean() > -0.7


def test_ard_prior_shrinks_the_weights_of_an_irrelevant_input():
    posterior = fit_posterior(
        "pvi:epochs=1000:prior=ard", make_nonlinear_rows(200, noise=0.2), hidden=(10,)
    )
    squares = posterior.weight_mean**2 + posterior.weight_std**2
    variances = posterior.network.blocks[0].get_matrix(squares).mean(axis=0)
    assert variances[2] < 0.2 * variances[0]


@pytest.mark.parametrize(
    ("method", "switches"),
    [
        ("pvi:epochs=20", ""),
        (
            "renyi",
            ":samples=100:batch_size=32:epochs=500:learning_rate=0.001"
            ":learning_rate_decay=false:skip_negligible=false",
        ),
    ],
)
def test_paper_preset_equals_the_default_with_every_correction_off(method, switches):
    rows = make_linear_rows(40)
    paper, explicit = (
        fit_posterior(text, rows, hidden=(5,))
        for text in (f"{method}:preset=paper", f"{method}:prior_std=1:warmup_fraction=0{switches}")
    )
    assert np.array_equal(paper.mean, explicit.mean)
    assert np.array_equal(paper.std, explicit.std)


def test_only_an_explicit_ceiling_limits_the_std():
    # With α < 1, small batches widen q beyond the prior.
    method = "renyi:preset=paper:alpha=0:samples=10:batch_size=2:epochs=100:learning_rate=0.01"
    unlimited, limited = (
        fit_posterior(f"{method}:prior_std=0.02:noise=0.4{suffix}", make_linear_rows(200))
        for suffix in ("", ":ceiling=0.5")
    )
    assert unlimited.weight_std.max() > 1.2 * 0.02
    assert limited.weight_std.max() == pytest.approx(0.5 * 0.02, rel=0.01)


def test_fixed_noise_requires_a_likelihood_with_a_noise_scale():
    config = ModelConfig(likelihood="heteroscedastic")
    with pytest.raises(ErrbarError, match="noise must be None with the heteroscedastic"):
        resolve_method("pvi:noise=1").fit_table(
            make_linear_rows(20), config, np.random.default_rng(0)
        )


def test_kl_weight_and_prior_std_match_the_closed_form():
    rows = make_linear_rows(60)
    posterior = fit_posterior("pvi:kl_weight=3:prior_std=0.2", rows)
    mean, std = solve_mean_field(posterior, rows, prior_precision=25, kl_weight=3)
    assert posterior.weight_mean == pytest.approx(mean, abs=0.01)
    assert posterior.weight_std == pytest.approx(std, rel=0.05)


@pytest.mark.parametrize("method", ["pvi", "renyi:alpha=1"])
def test_refitted_prior_reaches_its_fixed_point(method):
    rows = make_linear_rows(30)
    posterior = fit_posterior(f"{method}:prior=refitted", rows)
    variance = np.mean(posterior.weight_mean**2 + posterior.weight_std**2)
    assert posterior.diagnostics["prior_std"] == pytest.approx([variance**0.5], rel=1e-5)
    mean, _ = solve_mean_field(posterior, rows, prior_precision=1 / variance)
    assert posterior.weight_mean == pytest.approx(mean, abs=0.01)


def test_every_alpha_recovers_the_mean_and_std_decreases_with_alpha():
    rows, stds = make_linear_rows(200), []
    for alpha in ALPHAS:
        posterior = fit_posterior(f"renyi:alpha={alpha}:batch_size=200:epochs=3000", rows)
        error = abs(posterior.weight_mean - solve_mean_field(posterior, rows)[0])
        # Below 0 the bound rewards a q that has the posterior's peak in its flank.
        assert np.all(error < (0.02 if alpha >= 0 else 1.5 * posterior.weight_std))
        stds.append(posterior.weight_std.mean())
    assert stds[0] > stds[2] > stds[4] > stds[6]


@pytest.mark.parametrize(
    ("settings", "kl_weight", "tolerance"),
    [("preset=paper", 1.0, 1e-6), ("preset=default", 0.7, 0.01)],
)
@pytest.mark.parametrize("alpha", [*ALPHAS, 0.99])
def test_online_softmax_gives_the_gradient_of_the_bound(alpha, settings, kl_weight, tolerance):
    torch = pytest.importorskip("torch")
    rows, count = make_linear_rows(12), 6
    network, rng = Perceptron(3, (4,), 1, "tanh", dtype="float64"), np.random.default_rng(1)
    size = network.weight_count
    theta = network.asarray(np.append(network.initialize_weights(rng), 0.0))
    state = initialize_state(network, theta, [0.7, 0.7])
    state[STD, :size] = std = rng.uniform(0.05, 0.2, size)

    def build_objective():
        return network.create_objective(
            Gaussian(), rows, 12, np.random.default_rng(2), shuffle=False
        )

    normals = np.zeros((count, size))
    replay = build_objective()
    replay.run(draw_normals, 0, count, normals)
    method = f"renyi:alpha={alpha}:samples={count}:{settings}"
    run_steps(method, build_objective(), state, size, step_count=1, rate=0.01, kl_weight=kl_weight)

    mean = torch.tensor(theta, requires_grad=True)
    log_std = torch.tensor(np.log(std), requires_grad=True)
    weights = mean[:size] + log_std.exp() * torch.tensor(normals)
    first, second = (block.get_matrix(weights) for block in network.blocks)
    hidden = torch.tanh(first[..., :-1] @ torch.tensor(rows.x.T).double() + first[..., -1:])
    outputs = (second[..., :-1] @ hidden + second[..., -1:])[:, 0]
    normal = torch.distributions.Normal
    log_w = (
        normal(outputs, Gaussian().to_scale(mean[size:])).log_prob(torch.tensor(rows.y.T)).sum(1)
        + kl_weight
        * (
            normal(0, 0.7).log_prob(weights) - normal(mean[:size], log_std.exp()).log_prob(weights)
        ).sum(1)
        - 0.5 * kl_weight * NOISE_PRIOR_PRECISION * mean[size] ** 2
    )
    compute_renyi_bound(log_w, alpha).backward()
    # After one step, Adam's momentum is a tenth of the gradient.
    for row, expected in ((MEAN, mean.grad), (LOG_STD, log_std.grad)):
        assert 10 * state[row + 1, : len(expected)] == pytest.approx(
            expected.numpy(), abs=tolerance
        )


def draw_normals(objective, start, stop, out):
    for index in range(start, stop):
        objective.fill_normal(out[index])


def test_sampled_activations_have_the_moments_of_sampled_weights():
    rows = make_linear_rows(40)
    frozen, sampled = (
        fit_posterior(f"pvi:epochs=300:draws=4000:predict_by={mode}", rows, hidden=(6, 5))
        for mode in ("weights", "activations")
    )
    x = rows.x[[0, 0, 1, 2]]
    weight_outputs, activation_outputs = (
        posterior.compute_outputs(x).values[..., 0] for posterior in (frozen, sampled)
    )
    assert activation_outputs.mean(0) == pytest.approx(weight_outputs.mean(0), abs=0.02)
    assert activation_outputs.std(0) == pytest.approx(weight_outputs.std(0), rel=0.1)
    assert np.array_equal(weight_outputs[:, 0], weight_outputs[:, 1])
    assert abs(np.corrcoef(activation_outputs[:, 0], activation_outputs[:, 1])[0, 1]) < 0.1


def test_pruning_zeroes_low_snr_weights_and_preserves_predictions():
    rows = make_linear_rows(300)
    posterior = fit_posterior("pvi:epochs=500:ceiling=1", rows, hidden=(20,))
    pruned = fit_posterior("pvi:epochs=500:ceiling=1:prune=0.83", rows, hidden=(20,))
    is_pruned = abs(posterior.weight_mean) < 0.83 * posterior.weight_std
    assert pruned.diagnostics["pruned_share"] == pytest.approx(is_pruned.mean())
    assert is_pruned.mean() > 0.5
    assert not pruned.draw_samples(3, np.random.default_rng(0)).thetas[:, :-1][:, is_pruned].any()
    before, after = (
        posterior.compute_outputs(rows.x).values.mean(axis=0) for posterior in (posterior, pruned)
    )
    assert np.std(before - after) < 0.1


def test_default_prevents_overpruning_of_a_wide_network():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 4))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * rng.normal(size=1200)
    rows = ArrayData.from_arrays(x[:200], y[:200])
    default, converged = (
        fit_posterior(method, rows, (64, 64)) for method in ("pvi", "pvi:preset=paper")
    )
    errors = [
        np.std(posterior.compute_outputs(x[200:]).values.mean(axis=0)[:, 0] - y[200:])
        for posterior in (default, converged)
    ]
    assert errors[0] < 0.7 * errors[1]


def test_calibration_corrects_the_noise_of_an_overfitted_network():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2120, 8))
    rows = ArrayData.from_arrays(x, np.sin(2 * x[:, 0]) * x[:, 1] + 0.2 * rng.normal(size=2120))
    training, test = rows.take_rows(slice(120)), rows.take_rows(slice(120, None))
    posteriors = [
        fit_posterior(method, training, hidden=(30,)) for method in ("pvi", "pvi:calibration=false")
    ]
    calibrated, raw = (posterior.predict_dist(test.x) for posterior in posteriors)
    assert calibrated.compute_nll(test.y) < raw.compute_nll(test.y)
    errors = [abs(dist.compute_coverage(test.y, 0.9) - 0.9) for dist in (calibrated, raw)]
    assert errors[0] < min(errors[1], 0.05)
    assert posteriors[1].diagnostics["noise_factor"] == posteriors[1].diagnostics["std_factor"] == 1


def test_elbo_fraction_of_one_trains_as_alpha_one():
    rows = make_nonlinear_rows(60, noise=0.3)
    whole, half, expected = (
        fit_posterior(f"renyi:epochs=30:{settings}", rows, hidden=(5,))
        for settings in ("elbo_fraction=1", "elbo_fraction=0.5", "alpha=1")
    )
    assert np.array_equal(whole.mean, expected.mean)
    assert not np.allclose(half.mean, expected.mean)


def test_explicit_epochs_give_one_run_on_all_rows(monkeypatch):
    rows, runs = make_linear_rows(200), []
    objective = Perceptron(3, (5,), 1).create_objective(
        Gaussian(), rows, 50, np.random.default_rng(0)
    )
    run = type(objective).run

    def record_run(self, loop, start, stop, *state):
        runs.append((len(self.x), stop - start))
        run(self, loop, start, stop, *state)

    monkeypatch.setattr(type(objective), "run", record_run)
    fit_posterior("pvi:epochs=7:batch_size=50", rows, hidden=(5,))
    assert {row_count for row_count, _ in runs} == {200}
    assert sum(step_count for _, step_count in runs) == 28


@pytest.mark.parametrize("method", ["pvi", "renyi"])
def test_divergence_error_names_the_learning_rate(method):
    with pytest.raises(DivergedError, match="learning_rate"):
        fit_posterior(f"{method}:epochs=5:learning_rate=1e30", make_linear_rows(100), hidden=(5,))


@pytest.mark.parametrize(
    "text",
    [
        "pvi:kl_weight=-1",
        "pvi:prior=learnt",
        "pvi:predict_by=rows",
        "renyi:alpha=nan",
        "renyi:alpha=high",
        "renyi:samples=0",
        "renyi:elbo_fraction=-1",
        "pvi:calibration=2",
        "renyi:skip_negligible=2",
        "pvi:warmup_fraction=2",
        "pvi:noise=0",
        "pvi:preset=original",
    ],
)
def test_invalid_setting_raises_with_its_name(text):
    with pytest.raises(ErrbarError, match=text.split(":")[1].split("=")[0]):
        resolve_method(text)
