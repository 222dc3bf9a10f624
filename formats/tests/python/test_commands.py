"""The commands as a user runs them."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

np = pytest.importorskip("numpy")


def test_verify_checks_a_quantizer(fpemu):
    np.save("x.npy", np.random.default_rng(0).normal(size=(130, 224)).astype("f2"))
    options = ["--recipe", "mx_aiter_away", "--scale-layout", "blocked_128x4"]
    fpemu("quantize", "x.npy", "-o", "q.npz", *options)
    case = ["x=x.npy", "x_codes=codes.npy", "x_scale=q.npz"]
    codes = np.load("q.npz")["x"]
    np.save("codes.npy", codes)
    report = json.loads(fpemu("verify", *case, "--json", "-"))
    assert (report["verdict"], report["recipes"]) == ("bit-exact", ["mx_aiter_away"])
    assert report["scale_layouts"][0] == "blocked_128x4"

    codes[129, 17] ^= 0x40
    np.save("codes.npy", codes)
    assert "row 129, block 1" in fpemu("verify", *case, "--html", "report.html", status=1)
    assert "row 129, block 1" in Path("report.html").read_text()


def test_options_that_do_not_fit_are_refused(fpemu):
    np.save("x.npy", np.ones((4, 64), "f4"))
    np.save("ragged.npy", np.ones((4, 40), "f4"))
    for arguments, message in [
        ("quantize x.npy -o q --recipe mx_ct --amax 3", "no global scale"),
        ("quantize x.npy -o q --recipe nv_ct --amax 3,5", "a finite number"),
        ("quantize x.npy -o q --recipe nv_ct --scale-layout aiter_data_16x16", "layout for data"),
        ("quantize x.npy -o q --recipe nv_ct --data-layout aiter_data_16x16", "multiple of 16"),
        ("quantize x.npy -o q --recipe nv_ct --to gpt-oss", "cannot hold"),
        ("quantize x.npy -o x.npy --recipe nv_ct", "also an input"),
        ("quantize ragged.npy -o q --recipe mx_ct", "blocks of 32"),
        ("dequantize x.npy -o q", "no quantized weight"),
        ("dequantize x.npy -o q --dtype f64", "Choose from"),
        ("convert x.npy -o q --to compresed_tensors", "Did you mean compressed-tensors?"),
        ("relayout x.npy -o q", "Give --from, --to or both"),
        ("layout blocked_128x4 --shape 128", "RxC"),
    ]:
        assert message in fpemu(*arguments.split(), status=2)
    assert sorted(path.name for path in Path().iterdir()) == ["ragged.npy", "x.npy"]


def test_an_entry_that_cannot_be_read_does_not_block_the_others(fpemu):
    x = np.ones((4, 64), "f4")
    np.savez("in.npz", x=x, note="text", table=np.zeros(2, "i4,f4"), anything={"a": 1})
    report = fpemu("inspect", "in.npz")
    assert 'note: its dtype "<U4"' in report and "no problems" not in report
    for source in "in.npz", "x=in.npz":
        fpemu("quantize", source, "-o", "q.npz", "--recipe", "mxfp4")
        assert sorted(np.load("q.npz")) == ["x", "x_scale"]
    assert '"note" cannot be read' in fpemu("inspect", "x=in.npz:note", status=2)
    np.savez("case.npz", a=x, b=x, unit="hopper")
    assert '"unit" cannot be read' in fpemu("emulate", "case.npz", "-o", "out.npz", status=2)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's /proc/PID/io")
@pytest.mark.parametrize("output", ["out", "out.safetensors"])
def test_a_killed_run_leaves_nothing(fpemu, program, output):
    np.lib.format.open_memmap("p.weight.npy", "w+", "f2", (1 << 17, 1 << 13))  # sparse
    arguments = ["quantize", "p.weight.npy", "-o", output, "--recipe", "mx_ct", "--to", "quark"]
    with subprocess.Popen([program, *arguments]) as process:
        counters = Path(f"/proc/{process.pid}/io")
        while process.poll() is None and int(counters.read_text().split()[3]) < 1 << 20:
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert [path.name for path in Path().iterdir()] == ["p.weight.npy"]
