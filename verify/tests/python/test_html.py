"""The HTML reports, as headless Chromium reads and draws them."""

import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not installed")

HOSTILE = [
    "<script>document.title='ran'</script>",
    '"><img src=x onerror=alert(1)>',
    "</title></style></pre></td></svg><!--",
    "&lt;b&gt; {0} {} $x$ 重み",
]
SOME_BAD, MOST_BAD = (0xF9, 0x73, 0x16), (0xDC, 0x26, 0x26)


def chromium(page, *flags):
    quiet = ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
    # Chromium's sandbox does not start as root, which CI is.
    command = [CHROMIUM, "--headless", "--no-sandbox", "--disable-gpu", "--user-data-dir=profile"]
    command += [*quiet, *flags, Path(page).resolve().as_uri()]
    return subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()


class Document(HTMLParser):
    """What Chromium made of a page, which must be unable to run or fetch anything."""

    def __init__(self, page):
        super().__init__()
        self.text, self.command, self.tag = "", "", None
        Path(page).read_text(encoding="utf-8")
        self.feed(chromium(page, "--dump-dom"))

    def handle_starttag(self, tag, attrs):
        assert tag not in {"script", "img", "link", "iframe", "object", "a"}
        assert not [name for name, _ in attrs if name in {"src", "href"} or name.startswith("on")]
        self.tag = tag

    def handle_endtag(self, tag):
        self.tag = None

    def handle_data(self, data):
        if self.tag == "style":
            assert "url(" not in data
        elif self.tag == "pre":
            self.command += data
        else:
            self.text += data

    def words(self):
        printed = subprocess.check_output(["bash", "-c", "printf '%s\\0' " + self.command])
        return os.fsdecode(printed).split("\0")[:-1]


def small_integers(rows, columns):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(1, 4, (size, 16)).astype(np.float32) for size in (rows, columns))
    return {"a": a.astype(np.float16), "b": b.astype(np.float16), "out": a @ b.T}


def pixels_of(page, color):
    chromium(page, "--window-size=1100,2400", "--screenshot=shot.png")
    return np.argwhere((np.asarray(Image.open("shot.png").convert("RGB")) == color).all(-1))


def test_verify_page_reads_in_order_and_keeps_names_as_text(fpemu):
    case = small_integers(64, 96)
    case["out"][5, 7] = -2
    case |= {"a_source": case["a"]} | {name: np.zeros(1) for name in HOSTILE}
    name = "it's <b> $(touch x) `id`.st"
    save_file(case, name)
    words = ["verify", name, "--html", "new\nline \udcff.html"]
    fpemu(*words, status=1)
    page = Document(words[-1])
    parts = ["wrong 1 of 6,144 outputs", "Error map", "Distance from", "along K", "unquantized"]
    parts += ["Other units", "Worst outputs", "[5, 7]", "0xC0000000", "To reproduce"]
    places = [page.text.index(part) for part in parts]
    assert places == sorted(places)
    assert all(name in page.text for name in HOSTILE)
    assert page.words() == ["fpemu", *words]


def test_drift_page_keeps_names_and_metadata_as_text(fpemu):
    values = np.random.default_rng(0).standard_normal((8, 64)).astype(np.float32)
    tensors = {name: values * (i + 3) for i, name in enumerate(HOSTILE)}
    tensors |= {"skipped" + name: values[0] for name in HOSTILE}
    save_file(tensors, "<i>&amp;.st", {"key" + name: "value" + name for name in HOSTILE})
    fpemu("drift", "<i>&amp;.st", "--html", "r.html")
    page = Document("r.html")
    assert page.text.lstrip().startswith("fpemu drift: <i>&amp;.st")
    for name in HOSTILE:
        assert all(text in page.text for text in [name + "[8, 64]", "skipped" + name])
        assert f"key{name}value{name}" in page.text
    assert page.words()[2] == "<i>&amp;.st"


def test_each_lone_bad_output_among_16_million_is_drawn(fpemu):
    case = small_integers(4096, 4096)
    # Rounding noise in every other cell or so is what makes a map's file large.
    noisy = np.random.default_rng(1).random((256, 256)) < 0.5
    case["out"][::16, ::16].view(np.uint32)[noisy] += 1
    # A corner, a crossing of tile lines, and the last output.
    for at in [(0, 0), (1024, 2048), (4095, 4095)]:
        case["out"][at] = 1000
    save_file(case, "case.st")
    assert "3 of 16,777,216" in fpemu("verify", "case.st", "--html", "r.html", status=1)
    assert Path("r.html").stat().st_size < 2_000_000
    found = pixels_of("r.html", SOME_BAD)
    found -= found.min(0)
    # The map has 256 cells a side, and the legend lies below it.
    cells = found // ((found[:, 1].max() + 1) // 256)
    assert {tuple(cell) for cell in cells if cell[0] < 256} == {(0, 0), (64, 128), (255, 255)}


@pytest.mark.parametrize("shape", [(250, 3001), (3001, 250)])
def test_the_last_output_of_a_long_map_is_drawn(fpemu, shape):
    case = small_integers(*shape)
    case["out"][-1, -1] = np.nan
    save_file(case, "case.st")
    fpemu("verify", "case.st", "--html", "r.html", status=1)
    # The legend's swatch is the last 11 rows of that colour.
    rows = pixels_of("r.html", SOME_BAD)[:, 0]
    assert rows.max() - rows.min() > 11


def test_a_right_kernel_shows_no_red(fpemu):
    save_file(small_integers(300, 1), "case.st")
    fpemu("verify", "case.st", "--html", "r.html")
    assert len(pixels_of("r.html", SOME_BAD)) == len(pixels_of("r.html", MOST_BAD)) == 0
