"""Error is measured against what varies in an output, whatever its size, scale and offset."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from precision_tuner.accuracy.checks import pooled, worst
from precision_tuner.accuracy.gate import Gate

SHAPES = [(), (1,), (1, 1), (2,), (1, 3), (8, 1), (1, 10), (3, 5), (1, 17), (2, 7, 6), (1, 300)]
FP16_STEP = 2.0**-11


def worst_check(references, results):
    """As the search counts it, with every fourth sample held back."""
    gate = Gate(["y"]).calibrated(lambda: (({}, {"y": one}) for one in references))
    checks = [gate.check({}, {"y": right}, {"y": got}) for right, got in zip(references, results, strict=True)]
    pools = [{index: found for index, found in enumerate(checks) if (index % 4 == 3) == held} for held in (False, True)]
    return worst(worst(found) for pool in pools for found in pooled(pool).values())


def ratio(references, results):
    return worst_check(references, results).ratio


def one_value_off(z, random):
    z.reshape(-1)[random.integers(z.size)] += 30
    return z


def one_sample_replaced(z, random):
    z[-1] = np.where(z[-1] > 0, z[-1] - 2, z[-1] + 2)
    return z


def one_column_stuck(z, random):
    z.reshape(len(z), -1, z.shape[-1] if z.ndim > 1 else 1)[..., 0] = 2
    return z


CORRUPTIONS = {
    "only the offset is left": lambda z, random: 0 * z,
    "negated": lambda z, random: -z,
    "a tenth too large": lambda z, random: 1.1 * z,
    "shifted": lambda z, random: z + 0.2,
    "noisy": lambda z, random: z + 0.2 * random.choice([-1, 1], z.shape),
    "rounded to whole numbers": lambda z, random: np.floor(z) + 1,
    "another sample's": lambda z, random: np.roll(z, 1, axis=0),
    "NaN": lambda z, random: np.where(z == z.max(), np.nan, z),
    "one value off": one_value_off,
    "one sample replaced": one_sample_replaced,
    "one column stuck": one_column_stuck,
}


@st.composite
def outputs(draw, count):
    """Values of unit size, and how the model scales and shifts them: all alike, or each column in its own unit."""
    random, shape = np.random.default_rng(draw(st.integers(0, 2**16))), draw(st.sampled_from(SHAPES))
    scale = 10.0 ** draw(st.integers(-12, 9))
    offset = draw(st.sampled_from([0, 1, -30, 1000]))
    if shape and draw(st.booleans()):
        scale, offset = scale * 10.0 ** random.integers(0, 3, shape[-1]), offset * random.integers(0, 2, shape[-1])
    return random.standard_normal((count, *shape)), lambda z: ((z + offset) * scale).astype(np.float32), random


@pytest.mark.parametrize(("count", "examples"), [(4, 300), (300, 15)])
def test_fp16s_noise_passes_with_few_samples_and_with_many(count, examples):
    @settings(max_examples=examples, derandomize=True, deadline=None)
    @given(outputs(count))
    def check(case):
        z, output, random = case
        relative, absolute = FP16_STEP * random.uniform(-1, 1, (2, *z.shape))
        assert worst_check(output(z), output(z * (1 + relative) + absolute)).ratio <= 1

    check()


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(("count", "examples"), [(4, 60), (300, 2)])
def test_each_corruption_fails(corruption, count, examples):
    @settings(max_examples=examples, derandomize=True, deadline=None)
    @given(outputs(count))
    def check(case):
        z, output, random = case
        assert ratio(output(z), output(CORRUPTIONS[corruption](z.copy(), random))) > 1

    check()


@pytest.mark.parametrize("count", [4, 30, 1000])
def test_more_samples_do_not_fail_a_steady_error_within_the_limit(count):
    z, noise = np.random.default_rng(0).standard_normal((2, count, 1))
    assert ratio(z, z + 0.004 * noise) <= 1
    assert ratio(z, z + 0.03 * np.sign(noise)) > 1


def test_a_loud_sample_neither_fails_nor_hides_a_fault_in_a_quiet_one():
    z, noise = np.random.default_rng(0).standard_normal((2, 20, 64))
    z[0] *= 1e4
    assert ratio(z, z * (1 + FP16_STEP * noise)) <= 1
    assert ratio(z, np.where(np.arange(20)[:, None] == 5, 1.05 * z, z)) > 1


@pytest.mark.parametrize("unit", [1e2, 1e4, 1e6])
def test_a_huge_column_may_pass_through_zero_and_hides_no_fault_beside_it(unit):
    z, noise = np.random.default_rng(0).standard_normal((2, 40, 1, 6))
    z[7, 0, 0] = 1e-7
    units = 1000 * np.array([unit, 1, 1, 1, 1, 1])
    assert ratio(z * units, (z + FP16_STEP * noise) * units) <= 1
    assert ratio(z * units, (z + 0.02 * noise * (units == 1000)) * units) > 1


def test_copies_of_a_sample_change_nothing():
    z, noise = np.random.default_rng(0).standard_normal((2, 1, 2, 500))
    got = z + FP16_STEP * noise
    assert ratio(z.repeat(8, axis=0), got.repeat(8, axis=0)) == pytest.approx(ratio(z, got))
    assert ratio(z, got) <= 1
