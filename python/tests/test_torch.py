import itertools

import numpy as np
import plain
import pytest
import test_like
import test_processes

import fpemu
from fpemu._arrays import Kind, to_tensor

torch = pytest.importorskip("torch")

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
FP4 = torch.float4_e2m1fn_x2


def tensors(value, device="cpu"):
    """With the same strides; bytes become FP4."""
    if isinstance(value, dict):
        return {name: tensors(item, device) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(tensors(item, device) for item in value)
    if not isinstance(value, np.ndarray):
        return value
    dtype = FP4 if value.dtype == np.uint8 else getattr(torch, value.dtype.name)
    return torch.from_numpy(value.view(f"i{value.itemsize}")).to(device).view(dtype)


def array(tensor):
    return Kind().array(to_tensor(tensor, "tensor"))


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_go_in_and_come_out(device):
    case = plain.case()
    bias = torch.nn.Parameter(torch.arange(96, dtype=torch.bfloat16, device=device))
    given = {**tensors(case, device), "alpha": 0.5, "bias": bias}
    out = fpemu.emulate(**given, out_dtype=torch.bfloat16)
    assert out.device.type == device
    assert plain.same_bits(
        array(out), (plain.gemm(**case, alpha=0.5) + np.arange(96, dtype="f4")).astype(plain.BF16)
    )
    assert (
        fpemu.assert_gemm(out.t().contiguous().t(), **given, require="bit-exact").device == device
    )
    q = fpemu.quantize(out, "nv_modelopt", amax=out.abs().max())
    assert (q.scales.dtype, q.scales.device) == (torch.float8_e4m3fn, out.device)
    assert fpemu.dequantize(q, dtype=torch.float16).dtype == torch.float16


def test_views_are_not_copied():
    view = torch.zeros(8, 64, dtype=torch.uint8).view(FP4)[1::2, 3::5].t()
    tensor = to_tensor(view, "a")
    assert (tensor.pointer, tensor.strides, tensor.dtype) == (view.data_ptr(), [5, 128], "F4")


def test_tensors_without_plain_data():
    for bad in (torch.ones(4, 4, device="meta"), torch.ones(4, 4).to_sparse()):
        with pytest.raises(fpemu.Error, match="dense"):
            fpemu.emulate(bad, torch.ones(4, 4))


@pytest.mark.parametrize(
    ("like", "make"), [c for c in test_like.CALLS if "gpumode" in c[0].lower()]
)
def test_a_leaderboard_tuple_saved_by_torch(like, make, tmp_path, command):
    out, (data,) = tensors(make())
    torch.save(data, tmp_path / "data.pt")
    torch.save(out, tmp_path / "out.pt")
    source = tmp_path / "out.pt" if isinstance(out, list) else f"out={tmp_path / 'out.pt'}"
    assert command("verify", tmp_path / "data.pt", source, "--like", like).returncode == 0
    torch.save({"data": data, "out": out, "like": like}, tmp_path / "both.pt")
    assert command("verify", tmp_path / "both.pt").returncode == 0
    assert fpemu.verify(**fpemu.load(tmp_path / "both.pt", arrays="torch"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_emulating(name, device):
    case = fpemu.generate(130, 48, 256, a_format=name, profile="adversarial")
    expected = fpemu.emulate(**case, unit="b200")
    assert not plain.same_bits(expected, fpemu.emulate(**case))
    a, b, sfa, sfb = tensors(
        [case["a"], case["b"], plain.blocked(case["sfa"]), plain.blocked(case["sfb"])], device
    )
    buffer = torch.empty(0, device=device)
    with fpemu.torch.emulating("b200"):
        out = torch._scaled_mm(a, b.t(), sfa.flatten(), sfb, out_dtype=torch.float32)
        torch._scaled_mm(a, b.t(), scale_a=sfa, scale_b=sfb, out_dtype=torch.float32, out=buffer)
    assert out.device.type == device
    assert plain.same_bits(array(out), expected) and plain.same_bits(array(buffer), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_emulating_two_levels_of_scales(device):
    functional = torch.nn.functional
    if not hasattr(functional, "scaled_mm"):
        pytest.skip("needs PyTorch 2.10")
    case = plain.case()
    a, b, sfa, sfb = tensors(
        [case["a"], case["b"], plain.blocked(case["sfa"]), plain.blocked(case["sfb"])], device
    )
    recipe = [functional.ScalingType.BlockWise1x16, functional.ScalingType.TensorWise]
    swizzle = [functional.SwizzleType.SWIZZLE_32_4_4, functional.SwizzleType.NO_SWIZZLE]
    half = torch.tensor([0.5], device=device)
    with torch.inference_mode(), fpemu.torch.emulating("b200"):
        out = functional.scaled_mm(
            a, b.t(), [sfa, half], recipe, [sfb, half], recipe, swizzle, swizzle
        )
    assert plain.same_bits(array(out), plain.gemm(**case, alpha=0.25).astype(plain.BF16))


def test_emulating_leaves_float_scales_to_pytorch():
    a = torch.randn(16, 64).to(torch.float8_e4m3fn)
    inputs = a, a.t(), torch.tensor(0.3), torch.tensor(1.1)
    before = torch._scaled_mm(*inputs, out_dtype=torch.float32)
    with fpemu.torch.emulating("h100"):
        assert torch.equal(torch._scaled_mm(*inputs, out_dtype=torch.float32), before)


def test_fuzz_calls_scaled_mm_as_it_is():
    with fpemu.torch.emulating("b200"):
        result = fpemu.fuzz(
            torch._scaled_mm, like="torch._scaled_mm", trials=5, unit="b200", require="bit-exact"
        )
    assert result.verdicts == {"bit-exact": 5}


FORMATS_OF_SCALED_MM = ["nvfp4", "mxfp4", "mxfp8_e4m3", "e4m3"]
# Earlier releases check less on the CPU, and their meta kernel miscounts the scales of MXFP4.
NEEDS_CHECKS_ON_CPU = pytest.mark.skipif(torch.__version__ < "2.16", reason="needs PyTorch 2.16")


@NEEDS_CHECKS_ON_CPU
@pytest.mark.parametrize("name", FORMATS_OF_SCALED_MM)
def test_pytorchs_meta_kernel_takes_what_fuzz_gives(name):
    def kernel(*inputs, out_dtype):
        torch._scaled_mm(*(torch.empty_like(x, device="meta") for x in inputs), out_dtype=out_dtype)
        return fpemu.emulate(*inputs, like="torch._scaled_mm", out_dtype=out_dtype)

    assert fpemu.fuzz(kernel, like="torch._scaled_mm", a_format=name, trials=8, repeats=1).verdicts


def pytorch_accepts(*inputs, **options):
    """On CPU tensors PyTorch applies its checks for NVIDIA's cards, and only then gives up."""
    try:
        torch.nn.functional.scaled_mm(*inputs, **options)
    except ValueError as error:
        return "CPU does not support swizzle" in str(error)
    return True


@NEEDS_CHECKS_ON_CPU
@pytest.mark.parametrize("name", FORMATS_OF_SCALED_MM)
def test_functional_scaled_mm_takes_what_fuzz_gives(name):
    def kernel(*inputs, **options):
        assert pytorch_accepts(*inputs, **options)
        assert isinstance(inputs[2], list) == (name == "nvfp4")
        return fpemu.emulate(*inputs, **options, like="F.scaled_mm")

    options = {"a_format": name, "trials": 8, "repeats": 1, "device": "cpu"}
    assert fpemu.fuzz(kernel, like="F.scaled_mm", **options).verdicts


@NEEDS_CHECKS_ON_CPU
def test_fuzz_calls_functional_scaled_mm_as_it_is():
    settings = {"like": "F.scaled_mm", "unit": "b200", "out_dtype": "f32", "require": "bit-exact"}
    with fpemu.torch.emulating("b200"):
        result = fpemu.fuzz(torch.nn.functional.scaled_mm, trials=5, **settings)
    assert set(result.verdicts) == {"bit-exact"}


@NEEDS_CHECKS_ON_CPU
@pytest.mark.parametrize("mx", [False, True])
def test_emulating_demands_the_recipes_and_swizzles_that_pytorch_does(mx):
    functional = torch.nn.functional
    kinds, swizzles = functional.ScalingType, functional.SwizzleType
    tiled, linear = swizzles.SWIZZLE_32_4_4, swizzles.NO_SWIZZLE
    case = plain.case(128, 128, 128, mx=mx)  # with no padding, sizes do not tell the layout
    a, b, sfa, sfb = tensors(list(case.values()))
    accepted = 0
    for block, levels, swizzle in itertools.product(
        [kinds.BlockWise1x16, kinds.BlockWise1x32],
        [1, 2],
        [None, linear, tiled, [tiled, linear], [tiled, tiled], [linear, tiled]],
    ):
        recipe = [block, kinds.TensorWise][:levels]
        x, y = ([scales, torch.ones(1)][:levels] for scales in (sfa, sfb))
        inputs = a, b.t(), x, recipe, y, recipe, swizzle, swizzle
        expected = pytorch_accepts(*inputs)
        with fpemu.torch.emulating("b200"):
            assert pytorch_accepts(*inputs) == expected, (recipe, swizzle)
        accepted += expected
    assert accepted == (1 if mx else 3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_tensor_that_is_overwritten(device):
    def kernel(a, b, sfa, sfb):
        out = fpemu.emulate(a, b, sfa, sfb)
        b.zero_()
        return out

    with pytest.raises(fpemu.Mismatch, match='overwrote its input "b"'):
        fpemu.fuzz(kernel, arrays="torch", device=device, save=False)


def test_a_forked_child_works_beside_pytorch():
    first = "import torch\ntorch.set_num_threads(4)\n"
    script = "torch.ones(1 << 22).exp()\nwork_in_a_child()" + test_processes.FORKS
    assert test_processes.output_of(script, first) == ["7"] * 4


@NEEDS_GPU
@pytest.mark.parametrize(("like", "make"), test_like.CALLS)
def test_presets_on_the_gpu(like, make):
    _, inputs = make()
    on_gpu = tensors(inputs, "cuda")
    if like in ("flashinfer", "triton.dot_scaled") or "a16" in like:  # these have scales in bytes
        on_gpu = [x.view(torch.uint8) if getattr(x, "dtype", None) == FP4 else x for x in on_gpu]
    run = fpemu.run(*on_gpu, like=like)
    grouped = isinstance(run.out, list)
    for i, out in enumerate(run.out if grouped else [run.out]):
        arithmetic = run.arithmetic[i] if grouped else run.arithmetic
        for given in (inputs, on_gpu):
            emulated = fpemu.emulate(*given, like=like, **arithmetic)
            assert out.is_cuda and plain.same_bits(
                array(out), array(emulated[i] if grouped else emulated)
            )


@NEEDS_GPU
def test_the_kernel_runs_on_the_current_stream_and_on_the_tensors_themselves():
    case = tensors(plain.case(256, 256, 1024), "cuda")
    expected = fpemu.gemm(**case, alpha=0.5)
    late = torch.zeros_like(case["a"].view(torch.uint8))
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        late.copy_(case["a"].view(torch.uint8))
        out = fpemu.gemm(**{**case, "a": late}, alpha=0.5)
        assert not stream.query()  # nothing waited for it
    stream.synchronize()
    assert torch.equal(out, expected) and out.any()


@NEEDS_GPU
def test_the_kernel_takes_host_arrays_and_empty_groups():
    outs, lists = test_like.groups()
    assert fpemu.assert_gemm(fpemu.gemm(**lists), **lists)
    on_gpu = fpemu.gemm(**tensors(lists, "cuda"))
    assert [out.shape for out in on_gpu] == [out.shape for out in outs]
    assert fpemu.assert_gemm(on_gpu, **lists)


@NEEDS_GPU
def test_the_gpu_follows_a_residue_that_comes_first():
    case = fpemu.generate(40, 50, 333, a_format="f16", profile="outliers")
    case |= {"unit": "hopper_mma_k8", "k_slice": 104, "k_residue": 32}
    assert plain.same_bits(fpemu.emulate(**case, device="cuda"), fpemu.emulate(**case))


def test_a_saved_number_is_an_alpha(tmp_path):
    case = fpemu.generate(8, 16, 64, arrays="torch") | {"alpha": 0.3}
    torch.save(case | {"out": fpemu.emulate(**case)}, tmp_path / "case.pt")
    assert fpemu.verify(**fpemu.load(tmp_path / "case.pt")).verdict == "bit-exact"


@pytest.mark.parametrize("swizzled", [False, True])
def test_torchao_tensors_are_operands(swizzled):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")

    def to_nvfp4(x):
        second = nvfp4.per_tensor_amax_to_scale(x.abs().max())
        return nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=second, is_swizzled_scales=swizzled)

    def to_mx(dtype):
        return lambda x: mx.MXTensor.to_mx(x, dtype, 32, is_swizzled_scales=swizzled)

    torch.manual_seed(0)
    x, w = torch.randn(128, 256), torch.randn(256, 256)
    for recipe, quantized in (
        ("nv_torchao", to_nvfp4),
        ("mx_torchao_floor", to_mx(torch.float4_e2m1fn_x2)),
        ("mxfp8_e4m3_floor", to_mx(torch.float8_e4m3fn)),
    ):
        a, b = quantized(x), quantized(w)
        out = a.dequantize(torch.float32) @ b.dequantize(torch.float32).T
        assert fpemu.verify(out, a, b)
        assert fpemu.verify(out, a, b.t())
        assert not fpemu.verify(out, a, quantized(w.T.contiguous()))
        assert recipe in fpemu.assert_quantized(x, a).recipes
