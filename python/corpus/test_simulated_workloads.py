"""The workloads of python/hardware/comparison, which an H100 has run, simulated for each card.

None may raise an alarm. Attention and what torch.compile writes are also held to PyTorch's own
results. No model gives those kernels' bits, so this shows only that their function is right.
"""

import sys
from pathlib import Path
from typing import Any

import pytest
import torch
import triton

sys.path.append(str(Path(__file__).parents[1] / "hardware"))
from comparison import inductor_workloads, vllm_workloads
from comparison.on_card import simulating_workload, workloads
from comparison.tensors import Tensors

pytestmark = pytest.mark.parametrize("card", ["h100", "b200", "rtx5090"])
OTHERS = [name for name in workloads(has_card=False) if name.startswith(("vllm", "torchao"))]


@pytest.mark.parametrize("name", OTHERS)
def test_a_library_raises_no_alarm(card: str, name: str) -> None:
    if (card, name) == ("b200", "vllm.scaled_matmul_in_int8"):
        pytest.skip("tcgen05's products of integers are not covered")
    with simulating_workload(name, card) as run:
        try:
            workloads(has_card=False)[name](Tensors())
        except triton.CompilationError as error:
            pytest.skip(f"Triton {triton.__version__} refuses its source: {error.error_message}")
        except ValueError as error:
            if "not kernel arguments" not in str(error):
                raise
            pytest.skip(f"Triton {triton.__version__} refuses the key of its autotuner")
    assert run.launches


def assert_close(out: Any, exact: Any) -> None:
    """Inductor divides approximately and skips roundings, which can move a byte by one code."""
    if out.dtype.itemsize == 1:
        assert (out.view(torch.int8).int() - exact.view(torch.int8).int()).abs().max() <= 1
        return
    slack = max(4 * torch.finfo(out.dtype).eps, 1e-4) if out.is_floating_point() else 0
    torch.testing.assert_close(out.double(), exact.double(), rtol=slack, atol=slack)


def attention(q: Any, k: Any, v: Any) -> Any:
    """Causal, where the queries are the last tokens. The axes are token, head and channel."""
    seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    by_head = (x.double().transpose(0, 1) for x in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*by_head, seen, enable_gqa=True).transpose(0, 1)


def test_prefill_attention(card: str) -> None:
    with simulating_workload("vllm", card):
        q, k, v, out = vllm_workloads.prefill_attention(Tensors())
    for part in (slice(70), slice(70, None)):
        assert_close(out[part], attention(q[part], k[part], v[part]))


def test_paged_attention(card: str) -> None:
    with simulating_workload("vllm", card):
        q, k, v, out = vllm_workloads.paged_attention(Tensors())
    assert_close(out, attention(q, *(x.flip(0).flatten(0, 1)[:100] for x in (k, v))))


@pytest.mark.parametrize("name", inductor_workloads.CASES)
def test_torch_compile(card: str, name: str) -> None:
    function, make_arguments = inductor_workloads.CASES[name]
    with simulating_workload("inductor", card) as run:
        arguments = make_arguments(Tensors())
        outs = inductor_workloads.compiled(function, *arguments)
    assert run.launches
    expected = function(*arguments)
    for out, own in zip(*map(torch.utils._pytree.tree_leaves, (outs, expected)), strict=True):
        assert_close(out, own)
