"""fpemu in processes that fork, exit, pickle, or lose a file."""

import copy
import os
import pickle
import signal
import subprocess
import sys
import textwrap

import numpy as np
import plain
import pytest
import test_like

import fpemu

PRELUDE = """
import os, sys, threading
import numpy as np
import fpemu

x = np.random.default_rng(0).standard_normal((256, 2048), np.float32)

def work():
    q = fpemu.quantize(x, "nv_modelopt")
    fpemu.relayout(fpemu.dequantize(q).view("u1"), "transposed")
    case = dict(a=q.codes, b=q.codes, sfa=q.scales, sfb=q.scales)
    assert fpemu.verify(fpemu.emulate(**case), **case)

def work_in_a_child():
    child = os.fork()
    if child == 0:
        work()
        os._exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

def on_a_thread(job):
    thread = threading.Thread(target=job)
    thread.start()
    thread.join()
"""


def output_of(script, first=""):
    """From a new interpreter with four threads. The time limit only ends one that hangs."""
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", first + PRELUDE + textwrap.dedent(script)],
        env={**os.environ, "OMP_NUM_THREADS": "4"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            text = process.communicate(timeout=120)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, text
    return text.split()


FORKS = """
work()
work_in_a_child()
on_a_thread(work_in_a_child)
on_a_thread(lambda: (work(), work_in_a_child()))
work()
"""


def test_a_forked_child_works():
    assert output_of(FORKS) == ["7"] * 3


def test_a_forked_child_exits_although_another_thread_was_at_work():
    script = """
    a = np.broadcast_to(np.ones(4096, "f2"), (2**15, 4096))
    busy = threading.Thread(target=lambda: fpemu.emulate(a, a, unit="hopper"), daemon=True)
    busy.start()
    work()
    child = os.fork()
    if child == 0:
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert output_of(script) == ["7"]


@pytest.mark.parametrize(
    "call",
    [
        "work()",
        "fpemu.verify(np.broadcast_to(x[0, 0], (8192, 8192)), a=tall, b=tall)",
        "fpemu.fuzz(lambda a, b, sfa, sfb: fpemu.emulate(a, b, sfa, sfb))",
        "fpemu.fuzz(lambda a, b, sfa, sfb: [0 for _ in iter(int, 1) if False])",
    ],
    ids=["short calls", "a long verify", "fuzz", "a kernel that never returns"],
)
def test_exit_while_a_daemon_thread_works(call):
    script = f"""
    import time
    tall = np.broadcast_to(x[0], (8192, 2048))

    def forever():
        while True:
            {call}

    class SlowToGo:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)  # the thread gets to ask for the GIL while Python is exiting

    last = SlowToGo()
    sys.modules["last"] = last
    del last
    threading.Thread(target=forever, daemon=True).start()
    time.sleep(0.2)
    print("done")
    """
    assert output_of(script) == ["done"]


def test_reports_and_mismatches_are_pickled_whole():
    outs, lists = test_like.groups()
    outs[2] *= 2
    with pytest.raises(fpemu.Mismatch) as failure:
        fpemu.assert_gemm(outs, **lists)
    before = failure.value.report
    after = pickle.loads(pickle.dumps(failure.value))
    assert str(after) == str(failure.value) and before.causes
    for report in (after.report, pickle.loads(pickle.dumps(after.report)), copy.deepcopy(before)):
        assert (report.verdict, report.causes) == ("wrong", before.causes)
        assert (repr(report), report.to_dict()) == (repr(before), before.to_dict())
        assert report._repr_html_() == before._repr_html_()
        assert report.groups[0] and repr(report.groups[2]) == repr(before.groups[2])


def test_a_file_that_is_truncated_during_load_harms_nothing(tmp_path, monkeypatch):
    case, path = plain.case(256, 256, 1024), tmp_path / "case.safetensors"
    fpemu.save(path, case)
    read = fpemu._core.read

    def read_then_truncate(name):
        contents = read(name)
        os.truncate(name, 0)
        return contents

    monkeypatch.setattr(fpemu._core, "read", read_then_truncate)
    assert np.array_equal(fpemu.load(path)["b"], case["b"])


@pytest.mark.parametrize(
    "misread", [{"sfb_layout": "blocked_128x4"}, {"a_layout": "aiter_data_16x16"}]
)
def test_a_diagnosis_does_not_depend_on_the_number_of_threads(
    tmp_path, monkeypatch, command, misread
):
    case = fpemu.generate(32, 128, 512, profile="outliers")
    fpemu.save(path := tmp_path / "case.safetensors", **case, out=fpemu.emulate(**case, **misread))
    texts = []
    for threads in ("1", "8"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        texts.append(command("verify", path).stdout)
    assert texts[0] == texts[1] and "-layout" in texts[0]
