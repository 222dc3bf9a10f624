"""Times fpemu's NVFP4 kernels beside Humming's on the same weights, by the method of cuda_bench.

It needs PyTorch, Triton, `pip install humming-kernels` and a GPU. Humming gets the values of A in
bf16, and weights that it has reordered beforehand. fpemu reads both operands as NVFP4, with
swizzled scales.
"""

from functools import partial
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from time_mxfp4 import microseconds

import fpemu

WEIGHTS = [(7168, 16384), (4096, 7168), (7168, 2048)]  # N and K
ROWS = [1, 16, 128]


def humming_layer(codes: torch.Tensor, scales: torch.Tensor) -> Any:
    config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    layer = HummingLayer(
        len(codes), 16 * scales.shape[1], config, torch_dtype=torch.bfloat16
    ).cuda()
    layer.load_from_tensors(
        {
            "weight": codes.view(torch.uint8),
            "weight_scale": scales.view(torch.float8_e4m3fn),
            "weight_scale_2": torch.ones(1),
        }
    )
    layer.transform()
    return layer


def compare(layer: Any, case: dict[str, Any]) -> str:
    """Both times, once fpemu has given its declared bits and Humming a result close to them."""
    ours = {"a": case["a"], "b": case["b"], "out_dtype": "bf16"}
    for name in "sfa", "sfb":
        ours[name] = fpemu.relayout(case[name], "blocked_128x4")
        ours[name + "_layout"] = "blocked_128x4"
    run = fpemu.run(**ours)
    expected = fpemu.emulate(**(ours | run.arithmetic), device="cpu")
    assert torch.equal(run.out.view(torch.int16), expected.view(torch.int16))

    a = fpemu.dequantize(case["a"], case["sfa"], "nvfp4", dtype="bf16")
    # Its default choice for this M. Left out, it would compile the choices for every M.
    tuning = get_heuristics_config(layer.humming_config, shape_m=len(a))
    peer = partial(layer, a, tuning_config=tuning)
    # Humming may round partial sums to bf16.
    assert (peer().float() - expected.float()).abs().max() < 0.02 * expected.abs().max()

    time, peer_time = microseconds(partial(fpemu.gemm, **ours)), microseconds(peer)
    return f"{time:.1f} us ({run.kernel}), Humming {peer_time:.1f} us, ratio {time / peer_time:.2f}"


def main() -> None:
    for n, k in WEIGHTS:
        case = fpemu.generate(max(ROWS), n, k, arrays="torch", device="cuda")
        layer = humming_layer(case["b"], case["sfb"])
        for m in ROWS:
            rows = {"a": case["a"][:m], "sfa": case["sfa"][:m]}
            print(f"{m}x{n}x{k}: {compare(layer, case | rows)}", flush=True)


if __name__ == "__main__":
    main()
