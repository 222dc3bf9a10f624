from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

_Tensors: TypeAlias = Mapping[str, Tensor]
_Settings: TypeAlias = Mapping[str, str]
_Ran: TypeAlias = tuple[dict[str, Tensor], list[tuple[str, dict[str, str]]]]
_Kernel: TypeAlias = Callable[[Call], tuple[list[Tensor], str]]
_Failure: TypeAlias = tuple[str, dict[str, Tensor], dict[str, str], bool]

version: str

class Error(ValueError): ...

class Tensor:
    dtype: str
    item_bytes: int
    shape: list[int]
    strides: list[int]
    pointer: int
    def __init__(
        self,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int],
        at: int,
        owner: object,
        on_device: bool,
        /,
    ) -> None: ...

class Preset:
    name: str
    one_tuple: bool
    grouped: bool
    roles: list[str]
    paths: list[str]
    def roles_of(self, names: Sequence[str], /) -> dict[str, str]: ...

class Result:
    verdict: str
    warnings: list[str]
    json: str
    text: str
    page: str
    fragment: str
    groups: list[Result]

class Argument:
    role: str
    path: str
    is_output: bool
    spare: bool
    tensor: Tensor

class Call:
    arguments: list[Argument]
    sizes: list[list[int]]
    poisoned: bool

class FuzzOptions:
    trials: int
    repeats: int
    seed: int
    largest: Sequence[int]
    multiples: Sequence[int] | None
    shapes: Sequence[Sequence[int]]
    poison: bool

class ProbedLayout:
    role: str
    columns: int
    offsets: list[int]
    names: list[str]
    modes: tuple[list[tuple[int, int]], list[tuple[int, int]]]
    text: str

class ConversionOptions:
    requantize: bool
    exclude: Sequence[str]
    include: Sequence[str]
    drop: Sequence[str]
    other_loader: bool
    dry_run: bool
    def choose_recipe(self, name: str, /) -> None: ...
    def choose_convention(self, name: str, /) -> None: ...
    def choose_layouts(self, scales: str, data: str, /) -> None: ...
    def choose_scale(self, amax: float | None, stored: float | None, /) -> None: ...

class Outcome:
    lossless: bool
    losses: list[str] | None
    notes: list[str]
    warnings: list[str]
    quantized: list[str]
    left: list[str]
    def text(self, output: str, /) -> str: ...

def setting_names() -> list[str]: ...
def checked(settings: _Settings, /) -> dict[str, str]: ...
def spelled_out(settings: _Settings, /) -> dict[str, str]: ...
def verdict_to_require(name: str, /) -> str: ...
def devices() -> list[str]: ...
def unused(roles: Sequence[str], /) -> list[str]: ...
def preset(name: str, /) -> Preset: ...
def preset_names() -> list[str]: ...
def verify(tensors: _Tensors, settings: _Settings, device: str, drift: bool, /) -> Result: ...
def audit(
    tensors: _Tensors,
    settings: _Settings,
    device: str,
    rtol: float | None,
    atol: float | None,
    cosine: float | None,
    /,
) -> tuple[str, str, tuple[dict[str, Tensor], dict[str, str]] | None]: ...
def emulate(tensors: _Tensors, settings: _Settings, device: str, /) -> dict[str, Tensor]: ...
def generate(
    sizes: Sequence[int],
    profile: str,
    seed: int,
    dual: bool,
    residual: bool,
    settings: _Settings,
    /,
) -> tuple[dict[str, Tensor], dict[str, str]]: ...
def run(tensors: _Tensors, settings: _Settings, device: str, /) -> _Ran: ...
def launch(
    tensors: _Tensors,
    settings: _Settings,
    production: bool,
    index: int,
    stream: int,
    allocate: Callable[[str, list[int]], int],
    /,
) -> _Ran | None: ...
def quantize(
    x: Tensor, recipe: str, amax: float | None, stored: float | None, /
) -> tuple[Tensor, Tensor, str, tuple[float, str, float] | None, int]: ...
def dequantize(
    codes: Tensor,
    scales: Tensor,
    format: str,
    recipe: str | None,
    stored: float | None,
    dtype: str,
    /,
) -> Tensor: ...
def relayout(tensor: Tensor, source: str, to: str, shape: Sequence[int] | None, /) -> Tensor: ...
def read(path: str, /) -> tuple[dict[str, Tensor], dict[str, str]]: ...
def write(path: str, tensors: _Tensors, settings: _Settings, /) -> None: ...
def quantize_checkpoint(source: str, output: str, options: ConversionOptions, /) -> Outcome: ...
def convert_checkpoint(source: str, output: str, options: ConversionOptions, /) -> Outcome: ...
def dequantize_checkpoint(
    source: str, output: str, dtype: str, drop: Sequence[str], /
) -> Outcome: ...
def inspect(source: str, /) -> tuple[str, str]: ...
def drift(source: str, other: str | None, recipes: Sequence[str], /) -> tuple[str, str, str]: ...
def fuzz(
    kernel: _Kernel,
    settings: _Settings,
    takes: Sequence[str],
    device: str,
    options: FuzzOptions,
    required: str,
    /,
) -> tuple[dict[str, int], int, int, _Failure | None]: ...
def probe(
    kernel: _Kernel,
    settings: _Settings,
    takes: Sequence[str],
    sizes: Sequence[int] | None,
    /,
) -> list[ProbedLayout]: ...
def capability_of(card: str, /) -> int: ...
def shared_limit(capability: int, /) -> int: ...

class Launch:
    grid: Sequence[int]
    block: Sequence[int]
    cluster: Sequence[int]
    shared_bytes: int
    resident_blocks: int
    most_instructions: int
    def add_buffer(self, name: str, data: int, size: int, /) -> int: ...
    def add_parameter(self, data: bytes, /) -> None: ...
    def add_tensor_map(
        self,
        address: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        type: int,
        swizzle: int,
        fills_nan: bool,
        /,
    ) -> None: ...

class Fault:
    id: str
    text: str
    file: str
    line: int
    block: list[int]
    thread: list[int]

class Simulation:
    instructions: int
    fault: Fault | None
    printed: bytes

class PtxKernel:
    uses_tensor_memory: bool
    def __init__(self, ptx: str, name: str, capability: int, fuses: bool, /) -> None: ...
    def run(self, launch: Launch, /) -> Simulation: ...
