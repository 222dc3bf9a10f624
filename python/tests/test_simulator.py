"""Triton and Gluon kernels under `fpemu.simulating`."""

import linecache
import runpy
import signal
import threading
from pathlib import Path

import pytest

import fpemu

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language
kernels = pytest.importorskip("simulated_kernels")

ROOT = Path(__file__).parents[2]


def operands(m, n, k, a_format, **settings):
    return fpemu.generate(
        m, n, k, profile="outliers", a_format=a_format, arrays="torch", **settings
    )


def assert_bits(out, case, unit, **settings):
    expected = fpemu.emulate(**(case | {"out_dtype": out.dtype, "unit": unit} | settings))
    assert torch.equal(out.view(torch.uint8), expected.view(torch.uint8)), fpemu.verify(out, **case)


@pytest.mark.parametrize(
    ("card", "a_format", "tile", "transposed"),
    [
        ("a100", "bf16", 64, True),
        ("l4", "e4m3", 64, False),
        ("h100", "f16", 64, False),
        ("h100", "bf16", 128, True),
        ("h100", "e4m3", 64, False),
        ("b200", "f16", 64, True),
        ("b200", "e4m3", 128, False),
        ("rtx5090", "e5m2", 64, False),
    ],
)
def test_a_ragged_gemm_has_the_cards_bits(card, a_format, tile, transposed):
    case = operands(80, 144, 208, a_format)
    a, b = (x.T.contiguous().T if transposed else x for x in (case["a"], case["b"]))
    with fpemu.simulating(card):
        assert_bits(kernels.pointer_gemm(a, b, tile), case, card)


@pytest.mark.parametrize(
    ("card", "options"),
    [
        ("a100", {}),
        ("h100", {}),
        ("b200", {}),
        ("b200", {"specializes": True}),
        ("b200", {"num_ctas": 2}),
        ("rtx5090", {}),
    ],
)
def test_descriptors(card, options):
    case = operands(200, 272, 160, "f16")
    with fpemu.simulating(card) as run:
        assert_bits(kernels.descriptor_gemm(case["a"], case["b"], **options), case, card)
    assert run.launches == ["_descriptor_gemm"]
    assert ("has met no card" in str(run)) == (card == "b200")


@pytest.mark.parametrize(
    ("card", "a_format", "b_format"),
    [
        ("b200", "mxfp4", "mxfp4"),
        ("b200", "mxfp8_e4m3", "mxfp4"),
        ("sm120", "mxfp4", "mxfp4"),
        ("sm120", "mxfp8_e4m3", "mxfp8_e4m3"),
    ],
)
def test_mx_scales(card, a_format, b_format):
    case = operands(128, 128, 384, a_format, b_format=b_format)
    with fpemu.simulating(card):
        out = kernels.scaled_gemm(*(case[name] for name in ("a", "b", "sfa", "sfb")))
    assert_bits(out, case, card)


@pytest.mark.parametrize("card", ["b200", "rtx5090"])
def test_nvfp4_on_adversarial_scales(card):
    gemm = runpy.run_path(ROOT / "python/examples/triton_nvfp4.py")["nvfp4_gemm"]
    case = fpemu.generate(200, 136, 512, profile="adversarial", arrays="torch")
    tiled = (fpemu.relayout(case[name], "blocked_128x4") for name in ("sfa", "sfb"))
    # With a tile of f32, Triton 3.6 asks for more shared memory than sm_120 has.
    fits = card == "b200" or not triton.__version__.startswith("3.6")
    with fpemu.simulating(card):
        assert_bits(
            gemm(case["a"], case["b"], *tiled, torch.float32 if fits else torch.bfloat16),
            case,
            card,
        )


def test_the_bits_that_triton_gave_on_an_h100():
    own = runpy.run_path(ROOT / "python/hardware/triton_kernels.py")
    half, mx = (
        fpemu.load(ROOT / f"captures/h100/{name}.safetensors", arrays="torch")
        for name in ("f16-triton-uniform", "mxfp4-triton-f32out")
    )
    with fpemu.simulating("h100"):
        assert torch.equal(own["matmul"](half["a"], half["b"]), half["out"])
        a, b = (mx[name].view(torch.uint8) for name in "ab")
        out = own["mxfp4_matmul"](a, mx["sfa"], b.T.contiguous(), mx["sfb"], dtype=torch.float32)
    assert torch.equal(out, mx["out"])


def test_approximate_instructions_scans_and_atomics():
    x, out = torch.randn(5, 512) * 4, torch.empty(5, 256)
    numbers = torch.randint(0, 9, (3, 512), dtype=torch.int32)
    totals, ordered, counts = (
        torch.empty_like(numbers),
        torch.empty_like(numbers),
        numbers.new_zeros(9),
    )
    with fpemu.simulating("h100"):
        kernels.swiglu[(5,)](x, out, 256)
        kernels.ranks[(3,)](numbers, totals, ordered, counts, 512)
    assert fpemu.verify(out, x=x, op="gate").verdict == "bit-exact"
    assert torch.equal(totals, numbers.cumsum(1).int()) and torch.equal(
        ordered, numbers.sort().values
    )
    assert torch.equal(counts, numbers.flatten().bincount().int())


def source_of(fault):
    return linecache.getline(fault.file, fault.line)


@pytest.mark.parametrize(
    ("masks", "call", "tensor"),
    [((False, True), "tl.load", "x"), ((True, False), "tl.store", "out")],
)
def test_a_missing_mask(masks, call, tensor):
    storage = torch.zeros(2, 512)
    with fpemu.simulating("h100"), pytest.raises(fpemu.KernelFault) as failure:
        kernels.copy[(2,)](storage[0, :300], storage[1, :300], 300, *masks)
    (fault,) = failure.value.faults
    assert (fault.id, fault.block) == ("out-of-bounds", (1, 0, 0)) and call in source_of(fault)
    assert f'of "{tensor}", which has 1200' in fault.text
    assert not storage.any()


def test_whole_storages_let_a_kernel_reach_past_a_view():
    x, out = torch.ones(600), torch.zeros(600)
    with fpemu.simulating("h100", whole_storages=True):
        kernels.copy[(2,)](x[:300], out[88:388], 300, False, True)
        with pytest.raises(fpemu.KernelFault, match='byte 2400 of "x"'):
            kernels.copy[(2,)](x[92:392], torch.empty(300), 300, False, True)
    assert torch.equal(out.nonzero().flatten(), torch.arange(88, 388))


@pytest.mark.parametrize("card", ["h100", "b200"])
def test_a_gluon_pipeline(card):
    case = operands(128, 64, 128, "f16")
    with fpemu.simulating(card):
        assert_bits(kernels.staged_product(case["a"], case["b"], card == "b200"), case, card)


@pytest.mark.parametrize(
    ("card", "bug", "fault_id", "comments"),
    [
        ("h100", "no wait for the loads", "race", {"loads", "multiplies"}),
        ("h100", "reloads too early", "race", {"loads", "multiplies"}),
        ("b200", "a stale phase", "deadlock", {"waits"}),
        ("b200", "reloads too early", "race", {"loads", "multiplies"}),
        ("b200", "reads too early", "race", {"reads", "multiplies"}),
        ("b200", "never cleared", "uninitialized", {"stores", "reads"}),
        ("b200", "expects too much", "deadlock", {"waits"}),
    ],
)
def test_a_fault_in_that_pipeline_is_reported_with_its_lines(card, bug, fault_id, comments):
    case = operands(128, 64, 128, "f16")
    with fpemu.simulating(card), pytest.raises(fpemu.KernelFault) as failure:
        kernels.staged_product(case["a"], case["b"], card == "b200", bug)
    (fault,) = failure.value.faults
    others = [
        int(part.split(")")[0].split(".")[0]) for part in fault.text.split(f"{fault.file}:")[1:]
    ]
    lines = [linecache.getline(fault.file, line) for line in (fault.line, *others)]
    found = {line.split("# ")[-1].strip() for line in lines}
    # How far the other warps get before a deadlock depends on where Triton puts its barriers.
    found -= {"multiplies"} if fault_id == "deadlock" else set()
    assert (fault.id, found) == (fault_id, comments), failure.value


def test_autotuning_takes_the_first_configuration_that_fits_and_forgets_it():
    configs = [
        triton.Config({"tile": 128, "depth": depth}, num_stages=4) for depth in (256, 32, 64)
    ]
    tuned = triton.autotune(configs, ["k"])(kernels._pointer_gemm)
    case, out = operands(128, 128, 512, "f16"), torch.empty(128, 128)
    with fpemu.simulating("l4") as run:
        tuned[(1, 1)](case["a"], case["b"], out, 128, 128, 512, 512, 1, 512, 1)
    assert (tuned.best_config, tuned.cache, len(run.launches)) == (configs[1], {}, 1)
    assert_bits(out, case, "l4")


def test_fuzz_runs_inside():
    def kernel(a, b):
        return kernels.pointer_gemm(a, b)

    with fpemu.simulating("h100"):
        result = fpemu.fuzz(
            kernel, a_format="f16", trials=3, largest=(64, 64, 128), repeats=1, save=False
        )
    assert set(result.verdicts) == {"bit-exact"}


def test_probe_runs_inside():
    gemm = runpy.run_path(ROOT / "python/examples/triton_nvfp4.py")["nvfp4_gemm"]
    tiled = dict.fromkeys(("sfa_layout", "sfb_layout"), "blocked_128x4")
    with fpemu.simulating("b200") as run:
        found = fpemu.probe(lambda a, b, sfa, sfb: gemm(a, b, sfa, sfb), quiet=True, **tiled)
    assert [found[name].name for name in ("sfa", "sfb")] == ["blocked_128x4"] * 2 and run.launches


@triton.jit
def _follow(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


def test_a_table_of_pointers_reaches_only_what_is_exposed():
    x, out = torch.full((4,), 3.0), torch.zeros(1)
    table = torch.tensor([x.data_ptr()])
    with fpemu.simulating("h100") as run:
        with pytest.raises(fpemu.KernelFault, match="no tensor"):
            _follow[(1,)](table, out)
        run.expose(x=x)
        _follow[(1,)](table, out)
    assert out.item() == 3


@triton.jit
def _spin(flag):
    while tl.load(flag + 1, volatile=True) == 0:
        tl.store(flag, 1)


def test_an_endless_loop_ends_at_the_limit_or_at_ctrl_c(request):
    flag = torch.zeros(2, dtype=torch.int32)
    with (
        fpemu.simulating("h100", most_instructions=10_000),
        pytest.raises(fpemu.KernelFault, match="endless"),
    ):
        _spin[(1,)](flag)
    # A shell's background jobs start with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with fpemu.simulating("h100", most_instructions=2**31), pytest.raises(KeyboardInterrupt):
        _spin[(4,)](flag)


@triton.jit
def _count_events(x):
    tl.store(x, tl.inline_asm_elementwise("mov.u32 $0, %pm0;", "=r", [], tl.int32, False, 1))


def test_refusals():
    for card in ("mi300x", "v100", "exact", "h10"):
        with pytest.raises(fpemu.Error, match=card), fpemu.simulating(card):
            pass
    with fpemu.simulating("h100") as run:
        with pytest.raises(fpemu.Error, match="%pm0"):
            _count_events[(1,)](torch.zeros(1))
        with pytest.raises(fpemu.Error, match="on the CPU"):
            _spin[(1,)](torch.zeros(1, dtype=torch.int32, device="meta"))
    assert run.launches == []
