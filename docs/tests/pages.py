"""The fenced blocks of the manual, and the marks that say how each is tested.

Blocks run in order, in one empty folder for each page. Unless a mark says otherwise:

    sh, console    each command must succeed; one after "$ " must also print the lines below it
    python, pycon  runs in the page's one namespace; what follows ">>> " is checked by doctest
    cpp            must compile
    text, json, cmake, yaml   is not a command, and is left alone

In shown output, "..." stands for any text, and lines may be wrapped. A command that is a step of
CI, such as `./dev test`, is not run again: it must be found in CI's scripts.

A mark is a line `<!-- test: MARK -->` above the fence. A block may have several:

    gpu                   it needs a GPU, and is reported as skipped
    vulkan                it is skipped where there is no Vulkan device, not even in software
    nvcc                  it is skipped where there is no CUDA compiler
    given NAME            first call NAME in given.py, which makes what the reader would bring
    status N              the last command exits with N; for Python, 1 is a failed assertion
    add WORDS             a brief form: WORDS go after each command
    replace OLD with NEW  a brief form; the figures in shown output may then differ
    ci                    its commands are steps of CI, though they do not look it
    file NAME             the block is saved as NAME; a diff is applied to NAME
    output                this text is what the block before it prints
"""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MARKS = ("gpu", "vulkan", "nvcc", "given", "status", "add", "replace", "ci", "file", "output")
NOT_COMMANDS = ("text", "json", "cmake", "yaml")

_FENCE = re.compile(
    r"^(?P<marks>(?: *<!-- test:.*-->\n+)*) *(?P<fence>```+|~~~+)(?P<language>.*)\n"
    r"(?P<body>(?:.*\n)*?) *(?P=fence) *$",
    re.MULTILINE,
)


@dataclass
class Block:
    page: Path
    line: int
    language: str
    body: str
    marks: list[tuple[str, str]]
    output: str | None = None

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def all(self, mark):
        return [value for name, value in self.marks if name == mark]

    def brief(self, text):
        for change in self.all("replace"):
            old, new = change.split(" with ", 1)
            assert old in self.body, f"{self} has no {old!r} to replace"
            text = text.replace(old, new)
        return text

    def commands(self):
        """Each command on one line, with the output that is shown for it or None."""
        body = re.sub(r"\\\n\s*", "", self.body)
        if self.language == "sh":
            pairs = [(line, "") for line in body.splitlines()]
        else:
            assert body.startswith("$ "), f"{self} must start with a command"
            pairs = [part.partition("\n")[::2] for part in re.split(r"(?m)^\$ ", body)]
        pairs = [(re.sub(r"(^|\s)#.*", "", line).strip(), shown) for line, shown in pairs]
        return [(line, shown.strip() or None) for line, shown in pairs if line]


def blocks_of(page):
    text = page.read_text()
    blocks = []
    for found in _FENCE.finditer(text):
        line = text.count("\n", 0, found.start("fence")) + 1
        marks = re.findall(r"<!-- test: *(\S+) *(.*?) *-->", found["marks"])
        block = Block(page, line, found["language"].strip(), textwrap.dedent(found["body"]), marks)
        if block.language == "text" and block.body.startswith("$ "):
            block.language = "console"
        if block.all("output"):
            blocks[-1].output = block.body
        elif marks or block.language not in NOT_COMMANDS:
            blocks.append(block)
    return blocks


def prose_of(page):
    return _FENCE.sub("", page.read_text())
