"""The training jobs in JAX and optax: a complete fit is one compiled program of nested scans.

These were measured to be the fastest choices on a CPU: random numbers generated per epoch, by
threefry; no unrolling; and for small networks the optimizer on one flat vector.
"""

import math
import time
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
import speed_jobs as jobs

MAX_FLATTENED_WIDTH = 100


def compute_log_likelihood(outputs, y, log_noise):
    return jnp.sum(-0.5 * ((y - outputs[:, 0]) * jnp.exp(-log_noise)) ** 2 - log_noise)


def sum_squares(tree):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree))


def forward(layers, x, masks=None):
    for i, (weight, bias) in enumerate(layers[:-1]):
        x = jax.nn.relu(x @ weight + bias)
        if masks is not None:
            x = x * masks[i]
    return x @ layers[-1][0] + layers[-1][1]


def compute_map_loss(params, x, y, masks, scale):
    log_prob = compute_log_likelihood(forward(params["mean"], x, masks), y, params["log_noise"])
    return 0.5 * sum_squares(params["mean"]) - scale * log_prob


def compute_pvi_loss(params, x, y, normals, scale):
    variances = jax.tree.map(lambda log_std: jnp.exp(2 * log_std), params["log_std"])
    for i, (mean, variance) in enumerate(zip(params["mean"], variances, strict=True)):
        x = jax.nn.relu(x) if i else x
        x = x @ mean[0] + mean[1] + normals[i] * jnp.sqrt((x * x) @ variance[0] + variance[1])
    terms = jax.tree.map(
        lambda mean, variance, log_std: jnp.sum(0.5 * (mean**2 + variance) - log_std),
        *(params["mean"], variances, params["log_std"]),
    )
    return sum(jax.tree.leaves(terms)) - scale * compute_log_likelihood(x, y, params["log_noise"])


def compute_renyi_loss(params, x, y, normals, scale):
    def compute_log_weight(normal):
        layers = jax.tree.map(
            lambda mean, log_std, e: mean + jnp.exp(log_std) * e,
            *(params["mean"], params["log_std"], normal),
        )
        log_prob = compute_log_likelihood(forward(layers, x), y, params["log_noise"])
        return scale * log_prob + 0.5 * (sum_squares(normal) - sum_squares(layers))

    power = 1 - jobs.RENYI_ALPHA
    entropy = sum(jnp.sum(leaf) for leaf in jax.tree.leaves(params["log_std"]))
    return -jax.nn.logsumexp(power * jax.vmap(compute_log_weight)(normals)) / power - entropy


LOSSES = {
    "map": compute_map_loss,
    "dropout": compute_map_loss,
    "pvi": compute_pvi_loss,
    "renyi": compute_renyi_loss,
}


def sample_noise(job, key, step_count):
    """Sample the noise of `step_count` steps in one call, since each call slows compilation."""
    if job.method == "dropout":
        shape = step_count, job.batch_size, sum(job.hidden)
        mask = jax.random.bernoulli(key, 1 - jobs.DROPOUT_RATE, shape)
        return jnp.split(mask / (1 - jobs.DROPOUT_RATE), np.cumsum(job.hidden)[:-1], axis=2)
    if job.method == "pvi":
        normals = jax.random.normal(key, (step_count, job.batch_size, sum(job.widths[1:])))
        return jnp.split(normals, np.cumsum(job.hidden), axis=2)
    if job.method == "renyi":
        shapes = [shape for sizes in pairwise(job.widths) for shape in (sizes, sizes[1:])]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        normals = jax.random.normal(key, (step_count, jobs.RENYI_SAMPLE_COUNT, ends[-1]))
        blocks = [
            block.reshape(step_count, jobs.RENYI_SAMPLE_COUNT, *shape)
            for block, shape in zip(jnp.split(normals, ends[:-1], axis=2), shapes, strict=True)
        ]
        return list(zip(blocks[::2], blocks[1::2], strict=True))
    return None


def time_job(job: jobs.Job) -> jobs.Timing:
    batch_count = len(job.x) // job.batch_size
    optimizer = optax.adam(optax.cosine_decay_schedule(jobs.LEARNING_RATE, job.step_count))
    if max(job.hidden) <= MAX_FLATTENED_WIDTH:
        optimizer = optax.flatten(optimizer)
    compute_gradient = jax.grad(LOSSES[job.method])

    def run_step(state, batch):
        params, optimizer_state = state
        gradient = compute_gradient(params, *batch, batch_count)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), None

    @jax.jit
    def fit(params, x, y, permutations, key):
        def run_epoch(state, inputs):
            permutation, key = inputs
            noise = sample_noise(job, key, batch_count)
            return jax.lax.scan(run_step, state, (x[permutation], y[permutation], noise))

        state, keys = (params, optimizer.init(params)), jax.random.split(key, job.epochs)
        return jax.lax.scan(run_epoch, state, (permutations, keys))[0][0]

    key = jax.random.key(0)
    start_time, rng = time.process_time(), np.random.default_rng(0)
    mean = [
        (rng.normal(0, (n + 1) ** -0.5, (n, m)).astype("f4"), np.zeros(m, "f4"))
        for n, m in pairwise(job.widths)
    ]
    params = {"mean": mean, "log_noise": np.float32(np.log(0.5))}
    if job.method in ("pvi", "renyi"):
        params["log_std"] = jax.tree.map(lambda x: np.full_like(x, jobs.INITIAL_LOG_STD), mean)
    # numpy shuffles faster than XLA sorts.
    permutations = rng.permuted(np.tile(np.arange(len(job.x), dtype="i4"), (job.epochs, 1)), axis=1)
    arguments = params, job.x, job.y, permutations.reshape(job.epochs, batch_count, -1), key
    fitted = jax.block_until_ready(fit(*arguments))
    first_fit_end = time.process_time()
    jax.block_until_ready(fit(*arguments))
    step_seconds = (time.process_time() - first_fit_end) / job.step_count
    predictions = forward(jax.tree.map(np.asarray, fitted["mean"]), job.x_test)
    return jobs.Timing(step_seconds, first_fit_end - start_time, np.asarray(predictions)[:, 0])
