import json

import numpy as np

import fpemu


def test_a_cosine_is_taken_with_the_sources(tmp_path, command):
    random = np.random.default_rng(0)
    x, w = (random.standard_normal((rows, 512), np.float32) for rows in (32, 64))
    a, b = (fpemu.quantize(source, "nv_torchao_single") for source in (x, w))
    given = {"a": a.codes, "sfa": a.scales, "b": b.codes, "sfb": b.scales}
    fpemu.save(tmp_path / "plain.safetensors", **given)
    fpemu.save(tmp_path / "sources.safetensors", **given, a_source=x, b_source=w)

    def audit(name, cosine):
        return command("audit", tmp_path / f"{name}.safetensors", "--cosine", cosine, "--json", "-")

    plain, sources = (json.loads(audit(name, 0.985).stdout) for name in ("plain", "sources"))
    right, expected = fpemu.emulate(**given).ravel(), (x @ w.T).ravel()
    cosine = right @ expected / np.linalg.norm(right) / np.linalg.norm(expected)
    assert abs(sources["cosine_with_sources"] - cosine) < 1e-5
    # Quantization has used up most of the test's room.
    assert len(sources["unnoticed"]) < len(plain["unnoticed"])
    too_strict = audit("sources", 0.999)
    assert (too_strict.returncode, "a right kernel fails" in too_strict.stderr) == (2, True)
