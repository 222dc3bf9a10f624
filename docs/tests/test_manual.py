"""Runs what the manual shows; pages.py has the rules. It needs `./dev build` and, for the blocks in
Python, the installed package."""

import contextlib
import doctest
import functools
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import given
import pytest
from pages import MARKS, PAGES, ROOT, blocks_of, prose_of

CI_STEP = re.compile(r"(\./dev (?!fpemu|bench|fuzz)|pip |cmake |ctest\b|python/ci\b|\.ci/)")
BLOCKS = {page: blocks_of(page) for page in PAGES}


@pytest.fixture(autouse=True)
def _programs(monkeypatch):
    folders = [Path(sys.executable).parent, ROOT / "build/release", os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))


def shell(command):
    return subprocess.run(
        ["bash", "-o", "pipefail", "-ec", command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )


def matches(shown, printed, any_figures=False):
    shown, printed = (" ".join(text.split()) for text in (shown, printed))
    if any_figures:
        shown, printed = (re.sub(r"\d[\d.,]*", "0", text) for text in (shown, printed))
    return re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed) is not None


@functools.cache
def ci_lines():
    """The words of each line of .ci/run, and of the scripts that it leads to."""
    scripts, lines = [ROOT / ".ci/run"], [{".ci/run"}]
    for script in scripts:
        text = re.sub(r"(?s)<<'(\w+)'.*?\n\1\n|(^|\s)#[^\n]*", "", script.read_text())
        for line in text.replace("\\\n", " ").splitlines():
            words = re.sub(r'"|\$root/|(?<!\S)\./', "", line).replace("=", " ").split()
            lines.append(set(words))
            for path in (ROOT / word for word in words if re.fullmatch(r"\.?\w[\w/.-]*", word)):
                is_script = path.is_file() and path.read_bytes()[:64].startswith(b"#!")
                if is_script and path not in scripts and "build" not in path.parts[-3:-1]:
                    scripts.append(path)
    return lines


def ci_runs(command):
    """With the same program, verb, options and preset. Paths and other values may differ."""
    program, *rest = shlex.split(command)
    kept = [
        word.split("=")[0]
        for before, word in zip([program, *rest], rest, strict=False)
        if word.startswith("-") or (before in (program, "--preset") and word.isalpha())
    ]
    return any({program.removeprefix("./"), *kept} <= line for line in ci_lines())


class Reader:
    """Follows one page, in a folder that has the checkout's files."""

    def __init__(self, page, folder):
        self.folder, self.names, self.left = folder, {}, list(BLOCKS[page])
        for entry in ROOT.iterdir():
            if entry.is_dir():
                (folder / entry.name).symlink_to(entry)
        (folder / "dev").write_text(f'#!/bin/sh\nexec {shlex.quote(str(ROOT / "dev"))} "$@"\n')
        (folder / "dev").chmod(0o755)

    def follow_to(self, block):
        """Blocks that were not selected still make the inputs."""
        while (earlier := self.left.pop(0)) is not block:
            with contextlib.suppress(pytest.skip.Exception):
                self.follow(earlier)
        self.follow(block)

    def follow(self, block):
        assert {name for name, _ in block.marks} <= set(MARKS)
        if block.all("gpu"):
            pytest.skip(f"{block} needs a GPU")
        if block.all("vulkan") and "Vulkan is not available" in shell("fpemu list devices").stdout:
            pytest.skip(f"{block} needs a Vulkan device")
        if block.all("nvcc") and not shutil.which("nvcc"):
            pytest.skip(f"{block} needs nvcc")
        if block.language in ("python", "pycon") or re.search(r"(\$|--) python ", block.body):
            pytest.importorskip("fpemu")
        for name in block.all("given"):
            self.names.update(getattr(given, name)() or {})
        if block.all("file"):
            return self.write(block, Path(*block.all("file")))
        ways = {"sh": self.run, "console": self.run, "cpp": self.compile}
        ways |= {"python": self.execute, "pycon": self.execute}
        assert block.language in ways, f"{block}: name the block's language; see pages.py"
        ways[block.language](block)

    def write(self, block, path):
        if block.language != "diff":
            return path.write_text(block.body)
        old, new = (
            "".join(line[1:] for line in block.body.splitlines(True) if line[0] != sign)
            for sign in "+-"
        )
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))

    def run(self, block):
        commands = block.commands()
        for index, (command, shown) in enumerate(commands, 1):
            last = index == len(commands)
            brief = " ".join([block.brief(command), *block.all("add")])
            if brief == command and (block.all("ci") or CI_STEP.match(command)):
                for step in command.split(" && "):
                    assert ci_runs(step), f"{block}: CI's scripts do not run `{step}`"
                continue
            result = shell(brief)
            status = int(*block.all("status")) if last else 0
            assert result.returncode == status, f"{block}: {brief}\n{result.stdout}"
            # A benchmark succeeds even if it ran nothing, or found a wrong result.
            assert not re.search("Failed to match any benchmarks|ERROR OCCURRED", result.stdout)
            if shown := shown or (last and block.output):
                printed = re.sub(r"(?m)^\w[^:\n]*: \d+%\n", "", result.stdout)  # without progress
                same = matches(block.brief(shown), printed, brief != command)
                assert same, f"{block}: {brief} prints\n{result.stdout}"

    def execute(self, block):
        source, printed = block.brief(block.body), io.StringIO()
        if source.startswith(">>> "):
            test = doctest.DocTestParser().get_doctest(source, self.names, str(block), None, 0)
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
            assert runner.run(test, out=printed.write).failed == 0, printed.getvalue()
            return
        fails = block.all("status")
        with (
            pytest.raises(AssertionError) if fails else contextlib.nullcontext() as failure,
            contextlib.redirect_stdout(printed),
        ):
            before = set(self.names)
            exec(compile(source, str(block), "exec"), self.names)
            for name in sorted(set(self.names) - before):
                if name.startswith("test_"):
                    self.names[name]()
        text = printed.getvalue() + (str(failure.value) if fails else "")
        assert block.output is None or matches(block.output, text), f"{block} prints\n{text}"

    def compile(self, block):
        Path("example.cc").write_text(block.brief(block.body))
        includes = shlex.join(f"-I{folder}" for folder in ROOT.glob("*/include"))
        result = shell(f"${{CXX:-c++}} -std=c++20 -fsyntax-only {includes} example.cc")
        assert result.returncode == 0, result.stdout


@pytest.fixture(scope="module")
def reader_of(tmp_path_factory):
    return functools.cache(lambda page: Reader(page, tmp_path_factory.mktemp(page.stem)))


@pytest.mark.parametrize("block", [block for page in PAGES for block in BLOCKS[page]], ids=str)
def test_block(block, reader_of, monkeypatch):
    reader = reader_of(block.page)
    monkeypatch.chdir(reader.folder)
    reader.follow_to(block)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_prose(page):
    """No fence or mark was missed, commands in the text exist, and links lead somewhere."""
    prose = prose_of(page)
    assert not re.search(r"```|~~~|<!-- test", prose)
    for command, rest in re.findall(r"`fpemu ([a-z]+)([^`]*)`", prose):
        usage = shell(f"fpemu {command} --help")
        assert usage.returncode == 0, usage.stdout
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(re.findall(r"--[a-z-]+", usage.stdout))
    fenced = [line for blocks in BLOCKS.values() for b in blocks for line in b.body.splitlines()]
    for command in re.findall(r"`(\./dev [^`]*)`", prose):
        if command.startswith("./dev corpus"):  # too long for CI
            continue
        assert ci_runs(command) or any(line.startswith(command) for line in fenced), command
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose_of(target).lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nfpemu verfy\nfpemu list units\n```",
        "```console\n$ fpemu list units\nexact\n```",
        "- In a list:\n\n  ```text\n  $ false\n  ```",
        "```bash\ntrue\n```",
        "```sh\n./dev deploy\n```",
        "```sh\ncmake --preset nightly\n```",
        "```cpp\nint x = y;\n```",
        "<!-- test: status 1 -->\n```sh\ntrue\n```",
        "<!-- test: skip -->\n```sh\ntrue\n```",
        "```sh\necho 1\n```\n<!-- test: output -->\n```text\n2\n```",
    ],
)
def test_a_wrong_page_fails(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.md").write_text(text)
    (block,) = blocks_of(tmp_path / "page.md")
    with pytest.raises(AssertionError):
        Reader(PAGES[0], tmp_path).follow(block)
