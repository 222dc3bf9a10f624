"""Files written by the real packages are read, and those packages read what fpemu writes."""

import collections
import json
import os
from pathlib import Path

import pytest

np = pytest.importorskip("numpy")
torch = pytest.importorskip("torch")
st = pytest.importorskip("safetensors.torch")

TORCH_TYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float4_e2m1fn_x2",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
]


def copy(fpemu, source, output="out.safetensors"):
    fpemu("relayout", source, "-o", output, "--to", "linear")
    return st.load_file(output) if output.endswith(".safetensors") else None


def raw(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(raw(ours[name]), raw(tensor)), name


def every_dtype():
    data = torch.arange(48, dtype=torch.uint8).reshape(3, 16)
    tensors = {name: data.clone().view(getattr(torch, name)) for name in TORCH_TYPES}
    return tensors | {"bool": data > 9, "scalar": torch.tensor(1.5), "é": torch.zeros(0, 4)}


def test_every_dtype_in_safetensors_and_pt(fpemu):
    tensors = every_dtype()
    st.save_file(tensors, "in.safetensors")
    torch.save(tensors, "in.pt")
    assert_same(copy(fpemu, "in.pt"), tensors)
    copy(fpemu, "in.safetensors", "out.pt")
    assert_same(torch.load("out.pt", weights_only=True), tensors)
    assert_same(torch.load("out.pt", weights_only=True, mmap=True), tensors)


@pytest.mark.parametrize("protocol", [2, 4])
def test_pt_with_views_and_containers(fpemu, protocol):
    base = torch.randn(6, 8, 4)
    scales = torch.rand(8, 6).to(torch.float8_e4m3fn)
    marked = base[0].clone()
    marked.note = "an attribute"
    views = [base.permute(2, 0, 1), base[1:5:2, 3:, 1], base[2, :1].expand(5, 4), scales.T[2:]]
    state = torch.nn.Linear(3, 2).state_dict()
    contents = {
        "views": views,
        "pair": (torch.nn.Parameter(base[5]), {7: marked}),
        "state": state,
        "unit": "hopper",
        "k_slice": 1024,
        "other": [None, 2.5, 2**70, base.shape, torch.float16, base.device, {1}, b"bytes"],
    }
    torch.save(contents, "in.pt", pickle_protocol=protocol)
    expected = {f"views.{i}": view for i, view in enumerate(views)}
    expected |= {"pair.0": base[5], "pair.1.7": marked}
    expected |= {f"state.{name}": tensor for name, tensor in state.items()}
    assert_same(copy(fpemu, "in.pt"), expected)
    fpemu("inspect", "in.pt", "--json", "report.json")
    metadata = json.loads(Path("report.json").read_text())["metadata"]
    assert metadata == {"unit": "hopper", "k_slice": "1024"}

    torch.save(base, "alone.pt", pickle_protocol=protocol)
    assert_same(copy(fpemu, "alone.pt"), {"alone": base})


def test_pt_runs_nothing(fpemu):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    torch.save({"x": MakesFolder()}, "code.pt")
    assert "runs no code" in fpemu("inspect", "code.pt", status=2)
    assert not Path("made").exists()

    cycle = []
    cycle.append(cycle)
    doubling = [0]
    for _ in range(50):
        doubling = [doubling, doubling]
    for contents, message in [
        (cycle, "nested more than"),
        (doubling, "repeats its containers"),
        (torch.zeros(1).expand(1 << 20, 1 << 20), "expand to more than"),
        (torch.nn.Linear(2, 2), "torch.nn.modules.linear.Linear"),
        (torch.ones(2, 2)._neg_view(), "negated"),
    ]:
        torch.save(contents, "bad.pt")
        assert message in fpemu("inspect", "bad.pt", status=2)
    torch.save(collections.OrderedDict(), "old.pt", _use_new_zipfile_serialization=False)
    assert "before PyTorch 1.6" in fpemu("inspect", "old.pt", status=2)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(fpemu, save):
    values = np.random.default_rng(0).normal(size=(5, 6, 7)) * 20
    arrays = {
        code: values.astype(code) for code in ["i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "?"]
    }
    arrays |= {"fortran": np.asfortranarray(arrays["f4"]), "scalar": np.array(3.0)}
    arrays |= {"big": values.astype(">f4"), "vector": np.arange(3, dtype="u2")}
    save("in.npz", **arrays)
    copy(fpemu, "in.npz", "out.npz")
    with np.load("out.npz") as ours:
        assert sorted(ours) == sorted(arrays)
        for name, array in arrays.items():
            assert ours[name].dtype == array.dtype.newbyteorder("=")
            assert np.array_equal(ours[name], array), name


def test_npy_with_types_that_numpy_lacks(fpemu):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    x = torch.randn(6, 8).bfloat16()
    opaque = x.float().numpy().astype(ml_dtypes.bfloat16)
    np.save("opaque.npy", np.asfortranarray(opaque))
    np.save("view.npy", x.view(torch.int16).numpy())
    opaque.tofile("raw.bin")
    for source in ["x=opaque.npy", "x=view.npy:bf16", "x=raw.bin:bf16:6x8"]:
        assert_same(copy(fpemu, source), {"x": x})
    copy(fpemu, "opaque.npy", "out.npy")
    assert np.array_equal(np.load("out.npy").view(ml_dtypes.bfloat16), opaque)

    np.save("fp4.npy", np.array([[0.5, -6, 3, 0]], ml_dtypes.float4_e2m1fn))
    assert raw(copy(fpemu, "x=fp4.npy:e2m1")["x"]).tolist() == [0xF1, 0x05]
    np.save("objects.npy", {"a": 1})
    assert "numpy.savez" in fpemu("inspect", "objects.npy", status=2)


def write_gguf(gguf, path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_custom_alignment(64 if not options else 32)
    writer.add_array("tokenizer.ggml.tokens", ["a", "bc"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_float32("epsilon", 0.25)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("split", [False, True])
def test_reading_gguf(fpemu, split):
    gguf = pytest.importorskip("gguf")
    types = gguf.GGMLQuantizationType
    random = np.random.default_rng(1)
    x = random.normal(size=(2, 5, 256)).astype("f4")
    tensors = {"q8": (gguf.quantize(x, types.Q8_0), types.Q8_0), "plain": (x, None)}
    for kind, (elements, size) in gguf.GGML_QUANT_SIZES.items():
        if elements > 1 and kind not in (types.Q8_0, types.Q8_1):
            shape = (2, 50, 256 // elements * size)
            tensors[kind.name] = (random.integers(256, size=shape, dtype="u1"), kind)
    tensors["NVFP4"][0][...] &= np.tile(np.uint8([127] * 4 + [255] * 32), 4)  # unsigned scales
    write_gguf(gguf, Path("in.gguf"), tensors, **({"split_max_tensors": 9} if split else {}))
    path = min(Path().glob("in*.gguf"))
    assert "epsilon = 0.25" in fpemu("inspect", path, status=1)

    fpemu("dequantize", path, "-o", "out.npz")
    with np.load("out.npz") as ours, np.errstate(all="ignore"):
        for name, (data, kind) in tensors.items():
            decoded = name in ("q8", "MXFP4", "NVFP4")
            expected = gguf.dequantize(data, kind) if decoded else data
            assert ours[name].shape == expected.shape, name
            assert ours[name].tobytes() == expected.tobytes(), name


def test_writing_gguf(fpemu):
    gguf = pytest.importorskip("gguf")
    types = gguf.GGMLQuantizationType
    x = np.random.default_rng(2).normal(size=(7, 192)).astype("f4")
    write_gguf(gguf, "in.gguf", {"blk.0.ffn_up.weight": (x, None), "norm.weight": (x[0, :3], None)})
    for recipe, kind in [("mx_ggml", types.MXFP4), ("nv_ggml", types.NVFP4)]:
        fpemu("quantize", "in.gguf", "-o", "out.gguf", "--recipe", recipe)
        fpemu("dequantize", "out.gguf", "-o", "out.npz")
        reader = gguf.GGUFReader("out.gguf")
        weight, norm = reader.tensors
        assert reader.fields["tokenizer.ggml.tokens"].contents() == ["a", "bc"]
        assert "nested" not in reader.fields  # ggml refuses an array of arrays
        assert weight.tensor_type == kind
        assert np.array_equal(norm.data, x[0, :3])
        assert np.array_equal(gguf.dequantize(weight.data, kind), np.load("out.npz")[weight.name])
        if kind == types.MXFP4:
            assert np.array_equal(weight.data, gguf.quantize(x, kind))
