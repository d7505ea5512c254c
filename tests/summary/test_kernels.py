"""One suite for every back end."""

import math
import os

import numpy as np
import pytest
import torch

from lit_layerstats.summary import WIDTH, Groups, bucket_edges, merge_groups, statistics, summarize
from tests.oracle import as_array, assert_matches, reference

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Several of each back end's chunks, and a ragged end. The interpreter reads a million elements in seconds.
LONG = 135_001 if INTERPRETED else 700_001
SHORT = 5_003
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def stats_of(table, row=0):
    return {name: values[row] for name, values in statistics(table.cpu()).items()}


def check(*tensors):
    table = summarize(tensors)
    for row, tensor in enumerate(tensors):
        assert_matches(stats_of(table, row), reference(tensor))


def test_many_tensors_of_mixed_types_and_sizes_in_one_call(device):
    sizes = (1, 2, 15, 17, 2047, 2048, 4097, 16384)
    check(*(torch.randn(size, device=device).to(dtype) for size in sizes for dtype in FLOATS))


@pytest.mark.parametrize("magnitude", [1e-30, 1e-12, 1.0, 1e12, 1e30])
def test_any_magnitude(device, magnitude):
    check(torch.randn(SHORT, device=device) * magnitude, (torch.rand(SHORT, device=device) * magnitude).bfloat16())


def test_a_mean_far_larger_than_the_spread(device):
    check(torch.randn(LONG, device=device) + 1e4, (torch.randn(SHORT, device=device) - 1e4) * 1e-25)


@pytest.mark.parametrize("position", [0, 2048, SHORT - 1])
@pytest.mark.parametrize("outlier", [1e4, -1e30])
def test_one_huge_outlier_anywhere(device, position, outlier):
    x = torch.randn(SHORT, device=device) * 1e-6
    x[position] = outlier
    check(x)


def test_data_that_changes_along_its_length(device):
    noise = torch.randn(20_000, device=device)
    ramp = torch.logspace(-30, 30, len(noise), device=device)
    late = torch.cat([torch.zeros_like(noise), noise[:9] * 1e-20])
    check(noise * ramp, noise * ramp.flip(0), noise.sort().values, late, torch.cat([noise[:4096] + 1e6, noise]))


@pytest.mark.parametrize("value", [0.0, 0.1, -3e30, 1e-30])
def test_a_constant_has_no_spread(device, value):
    check(torch.full((SHORT,), value, device=device))


@pytest.mark.parametrize("dtype", FLOATS)
def test_nonfinite_values_are_counted_and_left_out(device, dtype):
    x = torch.randn(SHORT, device=device).to(dtype)
    x[[0, 3000, -1]] = torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype, device=device)
    check(x)
    nothing = stats_of(summarize([torch.full((5,), math.nan, dtype=dtype, device=device)], histograms=True))
    assert (nothing["nonfinite_frac"], nothing["zero_frac"], nothing["size"]) == (1, 0, 5)
    assert np.isnan([nothing[name] for name in ("mean", "std", "min", "norm_l2", "abs_p50")]).all()


def test_every_half_precision_number_is_read_exactly(device):
    bits = torch.arange(-(2**15), 2**15, 7 if INTERPRETED else 1, dtype=torch.int16, device=device)
    check(bits.view(torch.float16), bits[(bits >= 0) & (bits < 1024)].view(torch.float16))


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        torch.int8,
        torch.uint8,
        torch.int32,
        torch.int64,
        torch.bool,
        torch.cfloat,
    ],
)
def test_other_element_types(device, dtype):
    x = torch.randn(SHORT, device=device, dtype=torch.cfloat if dtype.is_complex else None) * 20
    check((x.abs() if dtype == torch.uint8 else x > 0 if dtype == torch.bool else x).to(dtype))


def test_views_and_sparse_tensors(device):
    x = torch.randn(61, 70, device=device)
    sparse = x * (x > 1)
    check(x.T, x[::2, 1::3], x.view(-1)[1:], x.half().view(-1)[3:4099], x[:1].expand(9, 70), x[0, 0])
    check(sparse.to_sparse(), sparse.to_sparse_csr(), torch.zeros(4, 4, device=device).to_sparse())


def test_zeros_are_counted_up_to_the_limit_after_scaling(device):
    near = torch.tensor(1e-10, device=device)
    check(torch.stack([near, near.nextafter(near * 0), near.nextafter(near * 2), -near * 0]))
    x = torch.randn(SHORT, device=device) * 1e-10
    for scale in (2.0**-16, torch.tensor(2.0**-16, device=device)):
        assert_matches(stats_of(summarize([x * 2**16], scale=scale)), reference(x))


@pytest.mark.parametrize("width", [1, 7, 3000])
def test_a_mask_drops_whole_positions_even_where_they_are_nan(device, width):
    x = torch.randn(2, max(3, 3000 // width), width, device=device)
    mask = torch.rand(x.shape[:2], device=device) < 0.6
    mask[0, :2] = torch.tensor([False, True])
    x[~mask] = math.nan
    table = summarize([x, x.transpose(0, 1), x], masks=[mask, mask.T, torch.zeros_like(mask)])
    assert_matches(stats_of(table, 0), reference(x[mask]))
    assert_matches(stats_of(table, 1), reference(x[mask]))
    assert stats_of(table, 2)["size"] == 0


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [4096, SHORT])
def test_a_difference_is_summarized_without_being_stored(device, dtype, size):
    before = torch.randn(size, device=device).to(dtype)
    after = before + (torch.randn(size, device=device) * 0.01).to(dtype)
    assert_matches(stats_of(summarize([after], minus=[before])), reference(after.double() - before.double()), rel=1e-7)


@pytest.mark.parametrize("seed", range(4 if INTERPRETED else 25))
def test_any_split_of_any_data_merges_to_the_same_summary(device, seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 20_000))
    draw = [rng.normal(size=size), rng.standard_cauchy(size), rng.lognormal(0, 3, size), rng.poisson(0.5, size)][
        seed % 4
    ]
    x = torch.tensor((draw + rng.choice([0, 1e3])) * 10.0 ** rng.integers(-20, 20), device=device).to(FLOATS[seed % 2])
    parts = x.tensor_split(sorted(rng.integers(0, size, 6).tolist()))
    merged = merge_groups(summarize(parts), Groups([rng.permutation(len(parts))]))
    assert_matches(stats_of(merged), reference(x))


def test_the_same_input_gives_the_same_bits_on_any_number_of_threads(device):
    x = torch.randn(SHORT if INTERPRETED else 3_000_000, device=device)
    threads, tables = torch.get_num_threads(), []
    for count in (3, 1, threads):
        torch.set_num_threads(count)
        tables.append(summarize([x]))
    assert torch.equal(tables[0], tables[1])
    assert torch.equal(tables[0], tables[2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_histograms_count_each_finite_value_in_its_bucket(device, dtype):
    x = (torch.randn(SHORT, device=device) * torch.logspace(-12, 3, SHORT, device=device)).to(dtype)
    x[:3] = torch.tensor([0.0, math.nan, math.inf])
    finite = as_array(x[x.isfinite()])
    table = summarize([x * 4], scale=0.25, histograms=True)
    assert table[0, WIDTH:].tolist() == np.histogram(finite, bucket_edges())[0].tolist()

    stats, magnitudes, bucket = stats_of(table), np.abs(finite), 2**0.25 - 1
    for name, quantile in {"abs_p50": 0.5, "abs_p99": 0.99, "abs_p999": 0.999}.items():
        assert stats[name] == pytest.approx(np.quantile(magnitudes, quantile), rel=bucket)
    nonzero = torch.tensor(finite[finite != 0])
    scaled = (nonzero * 448 / magnitudes.max()).float().to(torch.float8_e4m3fn).float()
    assert stats["underflow_fp16"] == pytest.approx((nonzero.half() == 0).double().mean().item(), abs=0.005)
    assert stats["underflow_fp8"] == pytest.approx((scaled == 0).double().mean().item(), abs=0.005)


@pytest.mark.skipif(INTERPRETED, reason="too long for the interpreter")
def test_a_hundred_million_equal_values(device):
    stats = stats_of(summarize([torch.full((10**8,), 0.001, device=device)]))
    assert (stats["norm_l2"], stats["norm_l1"]) == pytest.approx((10, 1e5), rel=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="too long for the interpreter")
def test_more_elements_than_32_bits_can_count(device):
    x = torch.ones(2**31 + 5, dtype=torch.bfloat16, device=device)
    x[-1], x[-2] = -7, 0
    stats = stats_of(summarize([x]))
    assert (stats["size"], stats["min"], stats["zero_frac"]) == (len(x), -7, 1 / len(x))
    assert stats["std"] == pytest.approx(math.sqrt(65 / len(x)), rel=1e-5)
