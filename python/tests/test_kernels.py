import numpy as np
import pytest

from tritpack import kernels

LAYOUTS = ["two-bit", "bitcos"]
NAMES = ["scalar", "avx2", "avx-vnni", "avx512", "avx512-zen5", "neon", "cuda"]
AVAILABLE = kernels.available()
KERNELS = [
    pytest.param(name, marks=pytest.mark.skipif(name not in AVAILABLE, reason=f"needs {name}"))
    for name in NAMES
]


@pytest.fixture
def random():
    return np.random.default_rng(0)


def product(activations, trits):
    return activations.astype(np.int64) @ trits.astype(np.int64).T


def test_no_available_kernel_goes_untested():
    assert "scalar" in AVAILABLE
    assert set(AVAILABLE) <= set(NAMES)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_products_equal_numpys_on_ragged_shapes_and_extreme_values(random, kernel, layout):
    for tokens, rows, columns in [(1, 1, 1), (1, 17, 63), (3, 16, 129), (35, 50, 1000)]:
        for zeros in (0, 0.4, 1):
            shares = [(1 - zeros) / 2, zeros, (1 - zeros) / 2]
            trits = random.choice(np.int8([-1, 0, 1]), (rows, columns), p=shares)
            packed = kernels.pack(trits, layout)
            assert np.array_equal(kernels.unpack(packed), trits)
            for values in (np.arange(-128, 128), [-128, 127]):
                activations = random.choice(np.int8(values), (tokens, columns))
                sums = kernels.matmul(activations, packed, kernel)
                assert sums.dtype == np.int32
                assert np.array_equal(sums, product(activations, trits))


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_longest_row_gives_the_largest_sum_exactly(kernel):
    activations = np.full(1 << 17, -128, np.int8)
    activations[0] = -127
    packed = kernels.pack(np.full((1, 1 << 17), -1, np.int8))
    assert kernels.matmul(activations, packed, kernel).tolist() == [(1 << 24) - 1]


def test_strides_types_and_leading_axes_do_not_matter(random):
    trits = random.integers(-1, 2, (140, 66), np.int8).T[::-2, ::2]
    activations = random.integers(-128, 128, (70, 4, 6), np.int8).T[:, ::2]
    for dtype in (np.int8, np.int64, np.float32, ">i2"):
        packed = kernels.pack(trits.astype(dtype, copy=False))
        sums = kernels.matmul(activations.astype(dtype, copy=False), packed)
        assert np.array_equal(sums, product(activations, trits))


def test_a_product_in_several_batches_is_whole(random, monkeypatch):
    monkeypatch.setattr(kernels, "_WORK_PER_CALL", 1)
    trits, activations = random.integers(-1, 2, (5, 40)), random.integers(-128, 128, (150, 40))
    assert np.array_equal(kernels.matmul(activations, kernels.pack(trits)), activations @ trits.T)


def test_absmean_is_bitnets_rule(random):
    weights = random.normal(size=(300, 200)).astype(np.float32).T[::2]
    mean = np.float32(np.abs(weights).mean(dtype=np.float64))
    trits, scale = kernels.absmean(weights)
    assert np.array_equal(trits, np.round(weights * (1 / mean)).clip(-1, 1))
    assert scale == pytest.approx(mean, rel=1e-6)


def test_bitcos_is_the_smaller_layout_for_sparse_weights(random):
    trits = random.choice([-1, 0, 0, 1], (256, 1024))
    assert kernels.pack(trits, "bitcos").nbytes < 0.85 * kernels.pack(trits, "two-bit").nbytes


@pytest.mark.parametrize(
    "call",
    [
        lambda _: kernels.pack([[2, 0]]),
        lambda _: kernels.pack([[257, 0]]),
        lambda _: kernels.pack([[0.5, 0]]),
        lambda _: kernels.pack([[np.nan, 0]]),
        lambda _: kernels.pack([["1"]]),
        lambda _: kernels.pack([1, 0]),
        lambda _: kernels.pack(np.zeros((0, 4))),
        lambda _: kernels.pack(np.zeros((1, (1 << 17) + 1))),
        lambda _: kernels.pack([[1]], "three-bit"),
        lambda _: kernels.absmean([[1.0, np.inf]]),
        lambda _: kernels.absmean([[1j]]),
        lambda _: kernels.absmean([1.0]),
        lambda packed: kernels.matmul([[128, 0]], packed),
        lambda packed: kernels.matmul([[1, 2, 3, 4]], packed),
        lambda packed: kernels.matmul(1, packed),
        lambda packed: kernels.matmul([[1, 2]], packed, "abacus"),
    ],
)
def test_a_wrong_shape_or_value_is_a_value_error(call):
    with pytest.raises(ValueError, match="hint: "):
        call(kernels.pack([[1, -1]]))
