"""`fpemu simulate` on programs in CUDA C++, and on fpemu's own kernels."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fpemu

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "python/tests/programs"
FPEMU = [sys.executable, "-m", "fpemu"]
FLAGS = "-cudart shared -lineinfo -gencode arch=compute_90a,code=compute_90a"
EMPTY = "__global__ void k() {} int main() { k<<<1, 1>>>(); }"

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")


def build(source, program, flags=FLAGS):
    subprocess.run(["nvcc", *flags.split(), source, "-o", program], check=True)
    return program


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return build(PROGRAMS / "faults.cu", tmp_path_factory.mktemp("faults") / "faults")


@pytest.fixture
def with_own_kernels(command):
    if "cuda" not in command("--version").stdout:
        pytest.skip("fpemu was built without CUDA")


@needs_nvcc
def test_a_program_prints_what_it_printed_on_an_h100(simulate, tmp_path):
    result = simulate("h100", build(PROGRAMS / "features.cu", tmp_path / "features"))
    assert result.stdout == (ROOT / "captures/h100-features.txt").read_text()
    assert result.returncode == 0 and len(result.summary["rejections"]) == 7


@needs_nvcc
def test_the_approximate_instructions_for_16_and_64_bits_give_an_h100s_bits(simulate, tmp_path):
    of_h100 = "eb67467ec351780e3ea881596163fb38bf454f1ce1a9298c3ced551c8dd39ea2"
    simulate("h100", build(PROGRAMS / "approximations.cu", tmp_path / "sweep"), tmp_path / "out")
    assert hashlib.sha256((tmp_path / "out").read_bytes()).hexdigest() == of_h100


@needs_nvcc
@pytest.mark.parametrize(
    ("planted", "kind"),
    [
        ("barrier", "race"),
        ("wait", "race"),
        ("overrun", "out-of-bounds"),
        ("stale", "out-of-bounds"),
        ("shared-overrun", "out-of-bounds"),
        ("deadlock", "deadlock"),
        ("spin", "deadlock"),
        ("unwritten", "uninitialized"),
        ("misaligned", "misaligned"),
        ("assertion", "assertion"),
    ],
)
def test_a_fault_is_reported_at_its_line(simulate, faulty, planted, kind):
    result = simulate("h100", faulty, planted)
    (fault,) = result.summary["faults"]
    assert (result.returncode, fault["id"], result.summary["program_status"]) == (1, kind, 0)
    assert result.stderr.startswith(f"{PROGRAMS / 'faults.cu'}:{fault['line']}: {kind}: ")
    lines = Path(fault["file"]).read_text().splitlines()
    assert planted in lines[fault["line"] - 1].partition("//")[2].split()


@needs_nvcc
def test_a_right_program_keeps_its_status(simulate, faulty):
    assert simulate("h100", faulty).returncode == 0
    result = simulate("h100", "sh", "-c", f"{faulty}; {faulty} status")
    assert (result.returncode, result.summary["simulated"]["Fill"]) == (7, 4)


@needs_nvcc
def test_a_call_that_is_not_covered_is_named(simulate, faulty):
    result = simulate("h100", faulty, "graph")
    assert result.returncode == 2 and "calls cudaStreamBeginCapture" in result.stderr


@needs_nvcc
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-arch=sm_90a", "linked statically"),
        ("-cudart shared -gencode arch=compute_90a,code=sm_90a", "no PTX for sm_90, only sm_90a"),
        ("-cudart shared -arch=sm_90 -rdc=true", "without -rdc"),
        ("-cudart shared -arch=sm_100", "no PTX for sm_90"),
        # The card would run the machine code, which is not made from that PTX.
        ("-cudart shared -arch=compute_80 -gencode arch=compute_90,code=sm_90", "no PTX for sm_90"),
    ],
)
def test_a_program_that_cannot_be_simulated_gets_the_flags(simulate, tmp_path, flags, cause):
    (tmp_path / "k.cu").write_text(EMPTY)
    result = simulate("h100", build(tmp_path / "k.cu", tmp_path / "k", flags))
    assert result.returncode == 2 and cause in result.stderr and f"nvcc {FLAGS}" in result.stderr


@needs_nvcc
@pytest.mark.parametrize(
    "flags",
    ["", "-arch=native", "-G -gencode arch=compute_100a,code=sm_100a", "-compress-mode=speed"],
)
def test_what_is_compiled_inside_gets_the_flags(simulate, tmp_path, flags):
    (tmp_path / "k.cu").write_text(EMPTY)
    result = simulate("b200", "sh", "-c", f"cd {tmp_path} && nvcc {flags} k.cu && ./a.out")
    assert (result.returncode, result.summary["simulated"]) == (0, {"k": 1})


@needs_nvcc
def test_nvrtc_and_the_driver(simulate, tmp_path):
    libraries = next(Path(shutil.which("nvcc")).resolve().parents[1].glob("**/libnvrtc.so"), None)
    if libraries is None:
        pytest.skip("no NVRTC")
    flags = f"-lnvrtc -lcuda -Xlinker -rpath={libraries.parent}"
    program = build(PROGRAMS / "runtime_compiled.cu", tmp_path / "program", flags)
    assert simulate("b200", program, "8").stdout == "49\n"
    assert "square.cu:2: out-of-bounds: " in simulate("b200", program, "9").stderr


@needs_nvcc
def test_ctrl_c_stops_a_kernel_even_if_the_program_catches_it(tmp_path):
    (tmp_path / "k.cu").write_text(
        "#include <csignal>\n#include <cstdio>\n"
        '__global__ void k(long n) { for (long i = 0; i < n; ++i) asm volatile(""); }\n'
        'int main() { signal(SIGINT, [](int) { _Exit(5); }); puts("ready"); fflush(stdout);'
        " k<<<1 << 30, 32>>>(1000); }"
    )
    words = [*FPEMU, "simulate", "--card", "h100", "--", build(tmp_path / "k.cu", tmp_path / "k")]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        run.stdout.readline()
        assert "fpemu: simulating k: " in run.stderr.readline()
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 5 and "fpemu on h100" in run.stderr.read()


@pytest.mark.usefixtures("with_own_kernels")
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("gpu/tests/captures/*.safetensors")), ids=lambda path: path.stem
)
def test_our_kernels_give_the_bits_that_they_gave_on_an_h100(simulate, tmp_path, path):
    options = ["--portable"] if "portable" in path.stem else []
    output = tmp_path / "out.safetensors"
    result = simulate("h100", *FPEMU, "run", path, "--device", "cuda", *options, "-o", output)
    assert result.returncode == 0 and result.summary["simulated"]
    assert fpemu.load(output)["out"].tobytes() == fpemu.load(path)["out"].tobytes()


@pytest.mark.usefixtures("with_own_kernels")
@pytest.mark.parametrize("card", ["a100", "h100", "b200"])
@pytest.mark.parametrize(("operands", "unit"), [("nvfp4", "blackwell"), ("bf16", "hopper")])
@pytest.mark.parametrize("profile", ["gaussian", "specials"])
def test_our_engine_gives_the_cpus_bits(simulate, tmp_path, card, operands, unit, profile):
    case = fpemu.generate(70, 40, 256, profile=profile, a_format=operands, b_format=operands)
    case |= {"unit": unit, "out_dtype": "f32"}
    fpemu.save(tmp_path / "case.safetensors", case)
    output = tmp_path / "out.safetensors"
    words = ["emulate", tmp_path / "case.safetensors", "--device", "cuda", "-o", output]
    result = simulate(card, *FPEMU, *words)
    assert result.returncode == 0 and result.summary["simulated"]
    assert fpemu.load(output)["out"].tobytes() == fpemu.emulate(**case).tobytes()


@pytest.mark.usefixtures("with_own_kernels")
@pytest.mark.parametrize(("card", "opcode"), [("b200", "tcgen05.mma"), ("rtx5090", "mma.sync")])
def test_the_self_test_has_block_scales_and_says_that_it_was_simulated(simulate, card, opcode):
    result = simulate(card, *FPEMU, "selftest", "--outputs", "2e6")
    assert result.returncode == 0 and "Simulated, not run on a card: 0 of" in result.stdout
    assert "holds on this card" not in result.stdout
    rows = [line for line in result.stdout.splitlines() if "mxfp" in line or "nvfp4" in line]
    assert len(rows) == 5 and all(opcode in row and "  F" in row for row in rows)


def test_arguments_reach_the_program_as_they_are(simulate):
    words = ["--Some_Flag", "[1,2]", "", "--", "-h", "--json"]
    assert simulate("b200", "printf", "%s|", *words).stdout == "".join(f"{w}|" for w in words)
    assert simulate("b200", "sh", "-c", "kill -KILL $$").returncode == 128 + signal.SIGKILL


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--card", "v100", "--", "true"], "sm_80 or later"),
        (["--card", "b200", "--", "no-such-program"], "cannot run no-such-program"),
        (["--card", "b200", "--json", "/no/such/folder.json", "--", "true"], "no such folder"),
        (["--card", "b200"], "program is required"),
    ],
)
def test_a_bad_command(command, words, cause):
    result = command("simulate", *words)
    assert result.returncode == 2 and cause in result.stderr


def test_the_stand_in_is_loaded_only_inside(simulate):
    source = "import fpemu; print('lib/fpemu/libcuda' in open('/proc/self/maps').read())"
    assert simulate("b200", sys.executable, "-c", source).stdout == "True\n"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "False\n"


def test_a_script_runs_in_python_with_the_users_sitecustomize(simulate, tmp_path, monkeypatch):
    """The file runs as the command's Python starts, as the script's does, and as the script."""
    (tmp_path / "sitecustomize.py").write_text("print('own', flush=True)")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    assert simulate("b200", tmp_path / "sitecustomize.py").stdout == "own\nown\nown\n"
