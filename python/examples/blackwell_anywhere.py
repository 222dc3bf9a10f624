"""PyTorch code for a B200, run on a machine that has no FP4."""

import torch

import fpemu

torch.manual_seed(0)
a, b = (
    fpemu.quantize(torch.randn(rows, 1024), "nv_torchao_single", scale_layout="blocked_128x4")
    for rows in (128, 256)
)
fp4 = torch.float4_e2m1fn_x2
arguments = a.codes.view(fp4), b.codes.view(fp4).t(), a.scales, b.scales

with fpemu.torch.emulating("b200"):
    out = torch._scaled_mm(*arguments, out_dtype=torch.bfloat16)

print(fpemu.assert_gemm(out, *arguments, like="torch._scaled_mm", unit="b200", require="bit-exact"))
