"""Prints a digest of each kind of product for which PyTorch calls a closed library.

Run it on an H100, and on the same machine in `fpemu simulate --card h100`, and compare.
"""

import hashlib
from typing import Any

import torch

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16


def show(name: str, out: Any) -> None:
    print(name, hashlib.sha256(out.cpu().view(torch.uint8).numpy().tobytes()).hexdigest()[:16])


def wide(*shape: int, dtype: Any = BF16) -> Any:
    return (torch.randn(shape) * torch.randn(shape).exp()).to(dtype).cuda()


def scales(*shape: int) -> Any:
    return torch.rand(shape).cuda()


def main() -> None:
    torch.manual_seed(0)
    a, b, bias = wide(1024, 512), wide(512, 1024), wide(1024)
    show("mm", a @ b)
    show("addmm", torch.addmm(bias, a, b))
    show("bmm", wide(4, 512, 256, dtype=torch.half) @ wide(4, 256, 512, dtype=torch.half))
    x, y = wide(1024, 512, dtype=torch.float32), wide(512, 1024, dtype=torch.float32)
    show("f32", x @ y)
    torch.backends.cuda.matmul.allow_tf32 = True
    show("tf32", x @ y)
    x, y = wide(1024, 512, dtype=FP8), wide(1024, 512, dtype=FP8).T
    ends = torch.tensor([256, 1024], dtype=torch.int32).cuda()
    for fast in (False, True):
        options = {"out_dtype": BF16, "use_fast_accum": fast}
        show(f"tensor {fast}", torch._scaled_mm(x, y, scales(1)[0], scales(1)[0], **options))
        show(f"row {fast}", torch._scaled_mm(x, y, scales(1024, 1), scales(1, 1024), **options))
        groups = wide(2, 256, 512, dtype=FP8).mT, scales(1024), scales(2, 256), ends
        show(f"groups {fast}", torch._scaled_grouped_mm(x, *groups, **options))
    show("bf16 groups", torch._grouped_mm(a, wide(2, 256, 512).mT, ends))
    show("blocks", torch._scaled_mm(x, y, scales(4, 1024).T, scales(8, 4).T, out_dtype=BF16))


if __name__ == "__main__":
    main()
