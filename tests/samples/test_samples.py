import numpy as np
import pytest
from graphs import MASKED_ATTENTION, load, parse

from precision_tuner import InputError
from precision_tuner.graph.model import InputSpec
from precision_tuner.samples.shapes import Profile, resized, settle_profile
from precision_tuner.samples.synthesize import synthesize

TEXT = {name: InputSpec(name, np.dtype("int64"), ("batch", "length")) for name in ("ids", "mask")}


def settle(shapes, inputs=TEXT, **stated):
    samples = {str(i): {name: np.zeros(shape) for name in inputs} for i, shape in enumerate(shapes)}
    return settle_profile(inputs, Profile(*(stated.get(part, {}) for part in ("min", "opt", "max"))), samples)


def test_the_range_comes_from_the_samples():
    profile = settle([(1, 64), (4, 16), (4, 16), (2, 128)])
    assert (profile.min["ids"], profile.opt["ids"], profile.max["ids"]) == ((1, 16), (4, 16), (4, 128))


def test_a_stated_shape_reaches_inputs_that_share_its_dimensions():
    profile = settle([(2, 16)], max={"ids": (8, 32)})
    assert profile.max == {"ids": (8, 32), "mask": (8, 32)}
    assert profile.min["mask"] == profile.opt["mask"] == (2, 16)


def test_a_mask_stays_as_long_as_past_plus_new():
    inputs = {name: InputSpec(name, np.dtype("int64"), (name,)) for name in ("past", "new", "mask")}
    sizes = [(0, 8, 8), (8, 1, 9), (9, 1, 10)]
    samples = {str(row): dict(zip(inputs, map(np.zeros, row), strict=True)) for row in sizes}
    profile = settle_profile(inputs, Profile(), samples)
    assert profile.min == {"past": (0,), "new": (1,), "mask": (1,)}
    assert profile.max == {"past": (9,), "new": (8,), "mask": (17,)}


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"max": {"ids": (1, 16)}}, "Widen the range"),
        ({"opt": {"ids": (9, 16)}, "max": {"ids": (4, 16)}}, "min <= opt <= max"),
        ({"max": {"idz": (4, 16)}}, "Did you mean 'ids'"),
        ({"min": {"ids": (4,)}}, "batch, length"),
    ],
)
def test_bad_ranges(stated, message):
    with pytest.raises(InputError, match=message):
        settle([(2, 16)], **stated)


def test_resizing_crops_and_repeats():
    assert resized({"x": np.array([[1, 2, 3]])}, {"x": (2, 2)})["x"].tolist() == [[1, 2], [1, 2]]


def test_lengths_shrink_with_the_axis_that_they_count():
    sample = {"tokens": np.ones((2, 9)), "lengths": np.array([9, 3])}
    assert resized(sample, {"tokens": (2, 4), "lengths": (2,)})["lengths"].tolist() == [4, 3]


def test_positions_go_on_counting_when_a_sample_grows():
    grown = resized({"position_ids": np.array([[0, 1, 2]])}, {"position_ids": (2, 5)})
    assert grown["position_ids"].tolist() == [[0, 1, 2, 3, 4]] * 2


def test_made_up_ids_are_in_range_and_masks_have_padding(tmp_path):
    samples = synthesize(load(MASKED_ATTENTION.model, tmp_path), Profile({}, {"input_ids": (3, 40)}, {})).values()
    ids, masks = (np.stack([sample[name] for sample in samples]) for name in ("input_ids", "attention_mask"))
    assert ids.shape == masks.shape == (4, 3, 40)
    assert (ids.min(), ids.max()) == (0, 49)
    assert set(masks.flat) == {0, 1}
    assert masks[..., 0].all()
    assert (np.diff(masks) <= 0).all()


def test_a_made_up_mask_covers_the_cache_and_the_new_tokens(tmp_path):
    proto = parse(
        """(int64[B,S] input_ids, int64[B,T] attention_mask, float[B,2,P,8] past_key) => (float[B,2,P,8] y) {
            y = Neg(past_key) }"""
    )
    sample = synthesize(load(proto, tmp_path), Profile({}, {"past_key": (1, 2, 5, 8)}, {}))["made-up 1"]
    assert sample["attention_mask"].shape == (1, 5 + sample["input_ids"].shape[1])


def test_made_up_images_have_an_ordinary_size(tmp_path):
    model = load(parse("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }"), tmp_path)
    assert {sample["x"].shape for sample in synthesize(model, Profile()).values()} == {(1, 3, 224, 224)}
