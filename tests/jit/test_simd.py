"""Generated SIMD code, compared with numpy and scipy."""

import itertools

import numpy as np
import pytest
from scipy import stats

from errbar.jit.cache import kernel
from errbar.jit.indirect import call_kernel, get_kernel_address
from errbar.jit.simd.fusion import fused
from errbar.jit.simd.inner_products import write_inner_products
from errbar.jit.simd.matmul import matmul
from errbar.jit.simd.matrices import allocate_aligned, pad_length, transpose_rows
from errbar.jit.simd.random import create_rng_state, fill_normal, fill_uniform, sample_uniform
from errbar.utils.arrays import get_namespace


@fused(writes=2, interleave=2)
def compute_exp_log_and_sum(x, shift):
    xp = get_namespace(x)
    return xp.exp(x), xp.log(abs(x) + shift), x * x


@kernel
def run_rule(exponential, logarithm, x):
    return compute_exp_log_and_sum(exponential, logarithm, x, 1e-3)


@kernel
def run_matmul(out, left, right):
    matmul(out, left, right)


@kernel
def fill_samples(normal, uniform, state):
    fill_normal(normal, state)
    fill_uniform(uniform, state)
    return sample_uniform(state)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("length", [1, 16, 1003])
def test_compiled_rule_matches_interpreted_rule(dtype, tolerance, length):
    x = np.random.default_rng(length).uniform(-60, 60, length).astype(dtype)
    compiled, interpreted = np.full((2, 2, length + 1), 7, dtype)
    total = run_rule(compiled[0, :-1], compiled[1, :-1], x)
    expected = compute_exp_log_and_sum(interpreted[0, :-1], interpreted[1, :-1], x, 1e-3)
    np.testing.assert_allclose(compiled, interpreted, rtol=tolerance)
    assert total == pytest.approx(expected, rel=tolerance)


@fused(writes=2)
def compute_exp_and_log(x):
    return get_namespace(x).exp(x), get_namespace(x).log(x)


@kernel
def run_exp_and_log(out, x):
    compute_exp_and_log(out[0], out[1], x)


def test_float64_exp_and_log_match_numpy_over_their_range():
    special = [0, -1, 1, np.inf, -np.inf, np.nan, -1e4, 1e300, 1e-300]
    x = np.concatenate([special, np.linspace(-707, 708, 999), np.linspace(0.5, 2, 999)])
    out = np.empty((2, len(x)))
    run_exp_and_log(out, x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(out, [np.exp(x), np.log(x)], rtol=2e-15)


def test_matmul_matches_numpy_on_random_shapes():
    rng = np.random.default_rng(0)
    # A single row, fewer columns than one vector, and both sides of the limits of packing.
    edge_shapes = [(1, 9, 40), (5, 3, 3), (33, 200, 128), (40, 512, 125), (40, 513, 64)]
    for rows, inner, columns in [*rng.integers(1, 140, size=(60, 3)), *edge_shapes]:
        left = rng.normal(size=(rows, inner)).astype(np.float32)
        right = allocate_aligned((inner, pad_length(columns, np.dtype(np.float32))), np.float32)
        right[...] = rng.normal(size=right.shape)
        storage = np.full(rows * columns + 32, 7, np.float32)
        out = storage[16:-16].reshape(rows, columns)
        run_matmul(out, left, right)
        np.testing.assert_allclose(out, left @ right[:, :columns], atol=2e-4)
        assert (storage[:16] == 7).all()
        assert (storage[-16:] == 7).all()


@kernel
def run_inner_products(out, left, right):
    write_inner_products(out, left, right)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_inner_products_match_numpy_on_all_small_shapes(dtype):
    rng = np.random.default_rng(0)
    for rows, columns, depth in itertools.product(range(1, 10), range(1, 11), (16, 48)):
        left, right = (rng.normal(size=(count, depth)).astype(dtype) for count in (rows, columns))
        storage = np.full(rows * columns + 8, 7, dtype)
        run_inner_products(storage[4:-4].reshape(rows, columns), left, right)
        expected = np.pad((left @ right.T).ravel(), 4, constant_values=7)
        np.testing.assert_allclose(storage, expected, atol=1e-5)


@kernel
def run_transpose(out, source, rows):
    transpose_rows(out, source, rows)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (16, 16), (37, 21)])
def test_transpose_rows_matches_numpy(dtype, row_count, column_count):
    rng = np.random.default_rng(0)
    source, rows = rng.normal(size=(50, column_count)).astype(dtype), rng.choice(50, row_count)
    out = allocate_aligned((column_count, pad_length(row_count, dtype)), dtype)
    run_transpose(out, source, rows)
    np.testing.assert_array_equal(out[:, :row_count], source[rows].T)


def get_first_value(values):
    return values[0]


def get_last_value(values):
    if values[-1] < 0:
        raise ValueError("negative value")
    return values[-1]


@kernel
def call_address(address, values):
    return call_kernel(address, values)


def test_indirect_call_compiles_caller_once_and_propagates_errors():
    values = np.array([1.0, 2.0])
    first, last = (get_kernel_address(f, values) for f in (get_first_value, get_last_value))
    assert (call_address(first, values), call_address(last, values)) == (1.0, 2.0)
    assert len(call_address.signatures) == 1
    with pytest.raises(ValueError, match="negative value"):
        call_address(last, -values)


def test_random_samples_pass_distribution_and_independence_tests():
    state = create_rng_state(np.random.default_rng(0))
    normal, uniform = np.zeros((2, 200_003), np.float32)
    fill_samples(normal, uniform, state)
    assert stats.kstest(normal, "norm").pvalue > 0.01
    assert stats.kstest(uniform, "uniform").pvalue > 0.01
    for lag in (1, 8, 16, 32):
        assert abs(np.corrcoef(normal[lag:] ** 2, normal[:-lag] ** 2)[0, 1]) < 0.01
    scalar_samples = [fill_samples(normal[:1], uniform[:1], state) for _ in range(2000)]
    assert stats.kstest(scalar_samples, "uniform").pvalue > 0.01
