"""Naming a card."""

import plain
import pytest

import fpemu


@pytest.mark.parametrize(
    ("card", "ways", "operands"),
    [("gb300", ["b300", "blackwell"], "nvfp4"), ("r9700", ["rdna4", "rdna4_wave64"], "f16")],
)
def test_a_card_that_leaves_the_kernel_a_choice(card, ways, operands):
    case = fpemu.generate(64, 64, 768, a_format=operands, profile="outliers", out_dtype="f32")
    outs = [fpemu.emulate(**case, unit=way) for way in ways]
    assert not plain.same_bits(*outs)
    for way, out in zip(ways, outs, strict=True):
        assert (
            fpemu.assert_gemm(out, **case, unit=card, require="bit-exact").arithmetic["unit"] == way
        )
