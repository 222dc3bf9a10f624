"""Faulty quantizers in NumPy. Each must get one confirmed cause, with its rule in words."""

import ml_dtypes
import numpy as np
import pytest
from plain import BF16, E2M1, E4M3, E8M0, blocked, unpack
from reports.parts import block_maxima, f32, nvfp4_divisor, to_e2m1, to_e4m3, to_fp8, to_nvfp4

import fpemu

ROWS, K = 96, 512


def source(seed=0):
    random = np.random.default_rng(seed)
    return (random.standard_normal((ROWS, K)) * 2 ** random.uniform(-3, 3, (ROWS, 1))).astype(BF16)


def spread(scales):
    return np.repeat(f32(scales), K // scales.shape[1], 1)


def packed(codes):
    return (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8)


def floor_scales(maxima):
    return (2 ** (np.floor(np.log2(maxima)) - 2)).astype(E8M0)


def mx(x, scales=None, divisors=None, cast=to_e2m1, **settings):
    """MXFP4 by the OCP rule, but for what is given."""
    scales = floor_scales(block_maxima(x, 32)) if scales is None else scales
    codes = cast(f32(x) / spread(scales if divisors is None else divisors))
    return {"x": x, "x_codes": codes, "x_scale": scales, **settings}


def nv(x, in_scales=1, in_codes=1, to_scale=to_e4m3):
    """NVFP4, with a further factor on the global scale in either place."""
    divisor = nvfp4_divisor(x) / 8
    scales = to_scale(block_maxima(x, 16) / 6 * divisor * np.float32(in_scales))
    codes = to_e2m1(f32(x) * (divisor * np.float32(in_codes)) / np.maximum(spread(scales), 1e-9))
    return {"x": x, "x_codes": codes, "x_scale": scales, "x_global_scale": divisor}


def fp8(x, scales=None, stored=None):
    scales = block_maxima(x, 128) / np.float32(448) if scales is None else f32(scales)
    codes = to_e4m3(f32(x) / spread(scales))
    return {"x": x, "x_codes": codes, "x_scale": scales if stored is None else stored(scales)}


def changed(case, name, change):
    return case | {name: change(case[name].copy())}


def blanked(where, value=0):
    def change(items):
        items.view(np.uint8 if items.itemsize == 1 else items.dtype)[where] = value
        return items

    return change


def truncating(y):
    return packed(np.searchsorted(E2M1[:8], np.abs(y), "right") - 1 + 8 * (y < 0))


def wrong_threshold(y):
    middles = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.5]
    return packed(np.searchsorted(middles, np.abs(y)) + 8 * (y < 0))


def truncated_to_e4m3(t):
    return f32((f32(t).view(np.uint32) & 0xFFF00000).view(np.float32)).astype(E4M3)


def zero_block_is_nan(x):
    x[5, 128:256] = x[70, :128] = 0
    with np.errstate(all="ignore"):
        return fp8(x)


def stride_ignored(x):
    wide = np.concatenate([x, source(1)], 1)
    return mx(wide.ravel()[: x.size].reshape(x.shape)) | {"x": wide[:, :K]}


def unknown_tiles(x):
    case = nv(x)
    tiles = case["x_scale"].reshape(3, 2, 16, 4, 2, 4).transpose(0, 3, 5, 1, 4, 2)
    return case | {"x_scale": tiles.reshape(ROWS, -1)}


FAULTS = {
    "half a block": (
        lambda x: mx(x, floor_scales(block_maxima(x, 16)[:, ::2])),
        "recipe",
        "elements 0 to 15 of its block",
    ),
    "no abs": (
        lambda x: mx(x, floor_scales(f32(x).reshape(ROWS, -1, 32).max(-1))),
        "recipe",
        "largest value, not its largest magnitude",
    ),
    "running maximum": (
        lambda x: fp8(x, np.maximum.accumulate(block_maxima(x, 128), 1) / 448),
        "recipe",
        "never reset",
    ),
    "exponent bias": (
        lambda x: mx(x, floor_scales(4 * block_maxima(x, 32)), a_recipe="mx_torchao_floor"),
        "recipe",
        "2^2 times the right one",
    ),
    "fnuz maximum": (lambda x: fp8(x, block_maxima(x, 128) / 240), "recipe", "divided by 240"),
    "inverse stored": (lambda x: fp8(x, stored=lambda s: 1 / s), "recipe", "the inverse of"),
    "scale truncated": (lambda x: nv(x, to_scale=truncated_to_e4m3), "recipe", "rounded down"),
    "scale floor": (
        lambda x: fp8(x, np.maximum(block_maxima(x, 128) / 448, 1e-3)),
        "recipe",
        "largest magnitude is at most",
    ),
    "another recipe": (
        lambda x: mx(x, a_recipe="mx_torchao_rceil"),
        "recipe",
        "exactly those of mx_torchao_floor",
    ),
    "zero block": (zero_block_is_nan, "recipe", "blocks of zeros"),
    "global dropped": (
        lambda x: nv(x, 8 / nvfp4_divisor(x), 8 / nvfp4_divisor(x)),
        "global-scale",
        "it is not applied",
    ),
    "global halved": (lambda x: nv(x, 0.7, 0.7), "global-scale", "0.7 times as much"),
    "global in scales only": (
        lambda x: nv(x, 1, 8 / nvfp4_divisor(x)),
        "global-scale",
        "without the global scale",
    ),
    "truncation": (lambda x: mx(x, cast=truncating), "recipe", "truncated toward zero"),
    "threshold": (lambda x: mx(x, cast=wrong_threshold), "recipe", "become 4"),
    "no signs": (lambda x: mx(x, cast=lambda y: to_e2m1(np.abs(y))), "recipe", "lose their signs"),
    "unscaled": (lambda x: mx(x, divisors=np.ones((ROWS, 1))), "recipe", "not scaled at all"),
    "truncation in a tail": (
        lambda x: mx(x, cast=lambda y: np.concatenate([to_e2m1(y[:64]), truncating(y[64:])])),
        "recipe",
        "only in rows 64-95",
    ),
    "neighbour's scale": (
        lambda x: mx(x, divisors=floor_scales(block_maxima(x, 32))[np.arange(ROWS) ^ 1]),
        "scale-layout",
        "row i takes row i xor 1",
    ),
    "nibbles": (
        lambda x: changed(mx(x), "x_codes", lambda c: c << 4 | c >> 4),
        "nibble-order",
        "xor 1",
    ),
    "halves in a byte": (
        lambda x: changed(
            mx(x),
            "x_codes",
            lambda c: packed(unpack(c).reshape(-1, 2, 16).swapaxes(1, 2).reshape(ROWS, -1)),
        ),
        "nibble-order",
        "within each 32",
    ),
    "not swizzled": (
        lambda x: (
            changed(nv(x), "x_scale", lambda s: np.pad(s.view(np.uint8), [(0, 32), (0, 0)]))
            | {"sfa_layout": "blocked_128x4"}
        ),
        "scale-layout",
        "takes it for linear",
    ),
    "unknown tiles": (unknown_tiles, "scale-layout", "takes the address to be"),
    "rows shuffled": (
        lambda x: changed(
            mx(x), "x_codes", lambda c: c[np.random.default_rng(0).permutation(ROWS)]
        ),
        "data-layout",
        "row 0 goes to",
    ),
    "stride ignored": (stride_ignored, "data-layout", "takes the tensor for contiguous"),
    "last rows": (
        lambda x: changed(
            changed(nv(x), "x_codes", blanked(np.s_[64:])), "x_scale", blanked(np.s_[64:])
        ),
        "unwritten",
        "rows 64-95",
    ),
    "last scales": (
        lambda x: changed(fp8(x), "x_scale", blanked(np.s_[:, 3])),
        "unwritten",
        "block 3",
    ),
    "NaN padding": (
        lambda x: {
            "x": x[:, :480],
            "x_codes": to_nvfp4(x[:, :480], np.float32(1))[0],
            "x_scale": blocked(
                np.pad(
                    to_nvfp4(x[:, :480], np.float32(1))[1].view(np.uint8),
                    [(0, 0), (0, 2)],
                    constant_values=127,
                )
            ),
        },
        "padding",
        "are NaN",
    ),
    "a global scale that drives scales into their floor": (
        lambda x: nv(x, 1 / 500, 1 / 500, lambda scales: to_e4m3(np.maximum(scales, 2**-6))),
        "global-scale",
        "below 0.015625 are raised",
    ),
    "e5m2 codes": (
        lambda x: changed(
            fp8(x),
            "x_codes",
            lambda _: (f32(x) / spread(to_fp8(x)[1])).astype(ml_dtypes.float8_e5m2).view(E4M3),
        ),
        "recipe",
        "e5m2",
    ),
    "fnuz codes": (
        lambda x: changed(
            fp8(x, block_maxima(x, 128) / 224),
            "x_codes",
            lambda c: f32(c).astype(ml_dtypes.float8_e4m3fnuz).view(E4M3),
        ),
        "recipe",
        "divided by 224",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_named_with_its_rule(name):
    build, cause_id, words = FAULTS[name]
    report = fpemu.verify(**build(source()))
    assert report.verdict == "wrong"
    assert {(cause.id, cause.confirmed) for cause in report.causes} == {(cause_id, True)}, str(
        report
    )
    assert words in report.causes[0].text, str(report)


@pytest.mark.parametrize("build", [mx, nv, fp8])
def test_the_right_quantizers_pass(build):
    report = fpemu.verify(**build(source()))
    assert report and not report.causes and not report.findings


def test_noise_gets_no_cause_and_no_layout():
    random = np.random.default_rng(0)
    case = mx(source())
    for name in ("x_codes", "x_scale"):
        case[name] = random.permutation(case[name].ravel()).reshape(case[name].shape)
    report = fpemu.verify(**case)
    assert (report.causes, report.scale_layouts, report.data_layouts) == ([], [], []), str(report)


def test_ties_away_from_zero_are_not_taken_for_a_gain():
    x = source()
    scales = (2 ** np.ceil(np.log2(block_maxima(x, 32) / 4))).astype(E8M0)  # as torchao's CEIL
    report = fpemu.verify(**mx(x, scales, cast=lambda y: to_e2m1(y * np.float32(1 + 2**-20))))
    assert [cause.text for cause in report.causes] == [
        "Ties between two codes go away from zero, not to the even code."
    ]
