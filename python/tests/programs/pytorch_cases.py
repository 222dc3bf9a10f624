"""Tests of PyTorch on a simulated H100. test_simulated_pytorch.py runs them in `fpemu simulate`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from cuda.bindings import driver, nvrtc

import fpemu

FP8 = torch.float8_e4m3fn


def wide(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) * torch.randn(shape).exp()).to(dtype).cuda()


def test_the_card():
    assert (torch.cuda.device_count(), torch.cuda.get_device_capability()) == (1, (9, 0))
    assert torch.cuda.get_device_properties(0).multi_processor_count == 132


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: (x % 3).sort(dim=0).values,
        lambda x: x.long() & 5,
        lambda x: x[x > 0].cumsum(0),
        lambda x: x.T[torch.tensor([2, 0])].half().softmax(1, dtype=torch.float32),
        lambda x: torch.add(x, x, out=x.new_empty(0)),
        lambda x: x.clone().index_fill_(0, x.new_tensor([1]).long(), 7)[:, ::2].contiguous(),
        lambda x: (
            torch.cat([x, x])
            .to(FP8)
            .view(torch.uint8)
            .view(torch.float4_e2m1fn_x2)
            .T.contiguous()
            .view(torch.uint8)
        ),
    ],
)
def test_an_operator_gives_the_cpus_result_in_any_thread(compute):
    x = 10 * torch.randn(5, 6)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(compute, x.cuda()).result()
    assert result.is_cuda and torch.equal(result.cpu(), compute(x))


def test_a_cpu_tensor_is_an_error_as_on_a_card():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="cuda") + torch.ones(3)
    with pytest.raises(fpemu.Error, match="on the card"):
        double[(1,)](torch.ones(4), torch.empty(4, device="cuda"), 4)


def test_new_memory_is_not_zero():
    assert torch.empty(100, device="cuda").isnan().all()


def test_random_numbers_follow_their_own_generator():
    def draw(seed):
        generator = torch.Generator("cuda").manual_seed(seed)
        return [torch.rand(4, device="cuda", generator=generator).tolist() for _ in range(2)]

    state = torch.get_rng_state()
    assert draw(1) == draw(1) != draw(2) and draw(1)[0] != draw(1)[1]
    assert torch.equal(state, torch.get_rng_state())


def test_products_have_the_bits_of_the_unit():
    a, b, bias = wide(64, 512), wide(512, 48), wide(48)
    sums = fpemu.emulate(a=a, b=b.T, unit="hopper", out_dtype="f32")
    assert not torch.equal(sums, fpemu.emulate(a=a, b=b.T, out_dtype="f32"))
    assert torch.equal(torch.mm(a, b, out_dtype=torch.float32), sums)
    assert torch.equal(F.linear(a, b.T, bias), (sums + bias).bfloat16())
    assert torch.equal(a.expand(2, -1, -1) @ b.expand(2, -1, -1), sums.bfloat16().expand(2, -1, -1))
    ends = torch.tensor([16, 64], dtype=torch.int32).cuda()
    groups = torch._grouped_mm(a, torch.stack([b, -b]), ends)
    assert torch.equal(groups, torch.cat([sums[:16], -sums[16:]]).bfloat16())


@pytest.mark.parametrize("fast", [False, True])
def test_fp8_products_scale_and_promote_as_pytorchs_kernels(fast):
    a, b = wide(64, 512, dtype=FP8), wide(48, 512, dtype=FP8)
    sfa, sfb = torch.rand(64, 1).cuda(), torch.rand(48, 1).cuda()
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": fast}
    arithmetic = {"unit": "hopper", "k_slice": "none" if fast else 128, "scale_order": "b_first"}
    want = fpemu.emulate(a=a, b=b, sfa=sfa, sfb=sfb, out_dtype="bf16", **arithmetic)
    assert torch.equal(torch._scaled_mm(a, b.T, sfa, sfb.T, **options), want)
    rows = F.ScalingType.RowWise
    assert torch.equal(F.scaled_mm(a, b.T, sfa, rows, sfb.T, rows, use_fast_accum=fast), want)
    ends = torch.tensor([64], dtype=torch.int32).cuda()
    grouped = torch._scaled_grouped_mm(a, b.T[None], sfa[:, 0], sfb.T, ends, **options)
    second = F.scaled_grouped_mm(
        a, b.T[None], sfa[:, 0], rows, sfb.T, rows, offs=ends, use_fast_accum=fast
    )
    assert torch.equal(grouped, second)
    assert fpemu.verify(grouped, a=a, b=b, sfa=sfa, sfb=sfb).verdict == "bit-exact"


def test_a_product_that_the_card_lacks_is_an_error():
    case = fpemu.generate(
        128, 128, 64, arrays="torch", sfa_layout="blocked_128x4", sfb_layout="blocked_128x4"
    )
    a, b, sfa, sfb = (case[name].cuda() for name in ("a", "b", "sfa", "sfb"))
    a, b = a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2)
    with pytest.raises(RuntimeError, match="needs sm_100"):
        torch._scaled_mm(a, b.T, sfa, sfb, out_dtype=torch.bfloat16)
    with pytest.raises(RuntimeError):
        wide(4, 8) @ wide(4, 8)


@triton.jit
def double(x, out, n):
    at = tl.arange(0, 4)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


@triton.jit
def follow(table, out):
    value = tl.load(tl.load(table).to(tl.pointer_type(tl.float32)))
    tl.device_print("value", value)
    tl.store(out, value)


def test_triton_reaches_a_tensor_through_a_table_and_prints(capsys):
    x, out = torch.full((1,), 2.5, device="cuda"), torch.empty(1, device="cuda")
    follow[(1,)](torch.tensor([x.data_ptr()], device="cuda"), out, num_warps=1)
    assert out.item() == 2.5 and "value: 2.500000" in capsys.readouterr().out


def test_torch_compile():
    x = torch.arange(100.0, device="cuda")
    assert torch.compile(lambda own: (2 * own + 1).sum())(x).item() == 10_000


def test_nvrtc_through_a_package_that_looks_it_up():
    _, program = nvrtc.nvrtcCreateProgram(b"__global__ void k() {}", b"own.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_90a"])
    image = bytes(bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
    nvrtc.nvrtcGetCUBIN(program, image)
    assert b".loc" in image and driver.cuModuleLoadData(image)[0] == driver.CUresult.CUDA_SUCCESS
