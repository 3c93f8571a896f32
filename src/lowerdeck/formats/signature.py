"""What a file takes and returns, and how that record travels inside the file."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from lowerdeck.errors import InputError
from lowerdeck.formats.reader import DamagedFile

FORMAT_VERSION = 1

ITEM_BYTES = {
    "bool": 1, "uint8": 1, "int8": 1, "int16": 2, "uint16": 2, "int32": 4, "int64": 8,
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8,
}  # fmt: skip


@dataclass(frozen=True)
class DynamicAxis:
    """An axis of size `factor * symbol + offset`, from `minimum` up to the size in the tensor's shape."""

    axis: int
    symbol: str
    minimum: int
    factor: int = 1
    offset: int = 0


@dataclass(frozen=True)
class TensorSpec:
    """One input or output, as the file stores it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: float | None = None
    zero_point: int | None = None
    torch_dtype: str | None = None
    """The dtype that `run` takes or returns; None in other compilers' files."""
    layout: str = "contiguous"
    """"channels_last": NCHW sizes over NHWC memory. "nhwc": the sizes too are in NHWC order."""
    dynamic: tuple[DynamicAxis, ...] = ()
    mutated: bool = False


@dataclass(frozen=True)
class Preprocessing:
    """How images or text become the model's inputs. The file records it for `run` and `inspect`, and does not do it."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """Applied to pixels from 0 to 1."""
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    keep_aspect: bool = True
    tokenizer: str | None = None

    def overridden(
        self, mean: tuple[float, ...] | None, std: tuple[float, ...] | None, tokenizer: str | None
    ) -> "Preprocessing":
        return replace(self, mean=mean or self.mean, std=std or self.std, tokenizer=tokenizer or self.tokenizer)


@dataclass(frozen=True)
class Signature:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    keywords: list[str] = field(default_factory=list)
    """The model's keyword arguments, in the order in which their tensors follow the positional ones."""
    constants: list[tuple[int, Any]] = field(default_factory=list)
    """(position among the flattened arguments, value) of each non-tensor that was compiled in."""
    preprocessing: Preprocessing = Preprocessing()


@dataclass(frozen=True)
class Metadata:
    target: str
    methods: dict[str, Signature]

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT_VERSION, **asdict(self)}, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: memoryview) -> "Metadata":
        try:
            record = json.loads(bytes(data))
            if record["format"] > FORMAT_VERSION:
                raise InputError("the file was written by a newer lowerdeck; upgrade to read it")
            return cls(str(record["target"]), {name: _signature(**m) for name, m in record["methods"].items()})
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
            raise DamagedFile("its record of inputs and outputs is unreadable") from error


def _signature(inputs: Any, outputs: Any, keywords: Any, constants: Any, preprocessing: Any) -> Signature:
    return Signature(
        [_tensor_spec(**spec) for spec in inputs],
        [_tensor_spec(**spec) for spec in outputs],
        [str(keyword) for keyword in keywords],
        [(int(position), value) for position, value in constants],
        _preprocessing(**preprocessing),
    )


def _preprocessing(mean: Any, std: Any, **rest: Any) -> Preprocessing:
    settings = Preprocessing(tuple(map(float, mean)), tuple(map(float, std)), **rest)
    names = settings.interpolation, settings.tokenizer or ""
    if not (0.1 <= settings.crop_fraction <= 10 and all(isinstance(name, str) for name in names)):
        raise ValueError(settings)
    return settings


def _tensor_spec(shape: Any, dynamic: Any, **rest: Any) -> TensorSpec:
    spec = TensorSpec(shape=tuple(map(int, shape)), dynamic=tuple(DynamicAxis(**axis) for axis in dynamic), **rest)
    sound = (
        isinstance(spec.name, str)
        and spec.dtype in ITEM_BYTES
        and spec.torch_dtype in ITEM_BYTES
        and (spec.layout == "contiguous" or (spec.layout in ("channels_last", "nhwc") and len(shape) == 4))
        and (spec.scale is None or (0 < spec.scale < math.inf and isinstance(spec.zero_point, int)))
        and isinstance(spec.mutated, bool)
        and all(isinstance(n, int) for d in spec.dynamic for n in (d.axis, d.minimum, d.factor, d.offset))
        and all(0 <= d.axis < len(shape) and d.factor > 0 and d.minimum <= spec.shape[d.axis] for d in spec.dynamic)
    )
    if not sound:
        raise ValueError(spec)
    return spec
