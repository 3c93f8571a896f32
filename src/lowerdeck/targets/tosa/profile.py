"""What each TOSA version, profile and extension allows, and the limits of level 8K."""

import math
from dataclasses import dataclass
from functools import cached_property

from lowerdeck.errors import require
from lowerdeck.ir.size import static
from lowerdeck.lowering.placement import MOST_AXES, Value

MOST_CONCATENATED = 64
_LARGEST_WINDOW = 8192

_MOVEMENT = "CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE SELECT"
_LAYERS = "ARGMAX AVG_POOL2D CONV2D DEPTHWISE_CONV2D TRANSPOSE_CONV2D MATMUL MAX_POOL2D CLAMP RESIZE"
_ORDERING = "MAXIMUM MINIMUM ABS EQUAL GREATER GREATER_EQUAL REDUCE_SUM"

# (operators, the element types of their main operand). A cast is written "from>to".
_EITHER = [
    ("ADD SUB MUL INTDIV", "INT32"),
    (f"{_MOVEMENT} LOGICAL_AND LOGICAL_OR LOGICAL_XOR LOGICAL_NOT REDUCE_ALL REDUCE_ANY", "BOOL"),
    ("LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT", "INT8 INT16 INT32"),
    ("IDENTITY", "BOOL INT8 INT16 INT32"),
]
_ALLOWED = {
    "FP": [
        *_EITHER,
        (
            f"{_MOVEMENT} {_LAYERS} {_ORDERING} IDENTITY GATHER ADD SUB MUL NEGATE ERF SIGMOID TANH CEIL FLOOR EXP"
            " LOG RECIPROCAL RSQRT SIN COS REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT",
            "FP16 FP32",
        ),
        ("CAST", "FP16>FP32 FP32>FP16 INT32>FP16 INT32>FP32 FP16>INT32 FP32>INT32 INT8>FP32 FP32>INT8"),
    ],
    "INT": [
        *_EITHER,
        (f"{_LAYERS} TABLE CONCAT", "INT8"),
        (f"{_ORDERING} CLZ CONCAT", "INT32"),
        (
            f"{_MOVEMENT.removeprefix('CONCAT')} GATHER MUL NEGATE RESCALE REDUCE_MAX REDUCE_MIN BITWISE_AND"
            " BITWISE_OR BITWISE_XOR BITWISE_NOT ARITHMETIC_RIGHT_SHIFT",
            "INT8 INT16 INT32",
        ),
        (
            "CAST",
            " ".join(
                f"{a}>{b}"
                for a in ("BOOL", "INT8", "INT16", "INT32")
                for b in ("BOOL", "INT8", "INT16", "INT32")
                if a != b
            ),
        ),
    ],
    "int16": [(f"{_LAYERS} TABLE", "INT16"), ("RESCALE", "INT48")],
    # Vela takes this; Arm's validator rejects it in a 1.0 file, even with the int16 extension.
    "npu": [("CONCAT", "INT16")],
}


@dataclass(frozen=True)
class Profile:
    name: str
    version: str
    features: frozenset[str]
    """Profiles and extensions, by their 1.0 names; 0.80's base profile includes int16 and double rounding."""

    @cached_property
    def _allowed(self) -> set[tuple[str, str]]:
        missing = ("SIN", "COS") if self.version == "0.80" else ()
        rows = [row for feature in self.features for row in _ALLOWED.get(feature, ())]
        return {(op, t) for names, types in rows for op in names.split() if op not in missing for t in types.split()}

    def allows(self, op: str, dtype: str) -> bool:
        return (op, dtype) in self._allowed

    def check(self, value: Value) -> None:
        main = value.operands()[value.op == "SELECT"]
        dtype = f"{main.dtype}>{value.dtype}" if value.op == "CAST" else main.dtype
        require(self.allows(value.op, dtype), f"{self.name} has no {value.op} for {dtype.lower().replace('>', ' to ')}")
        for tensor in (*value.operands(), value):
            require(len(tensor.shape) <= MOST_AXES, "TOSA's level 8K allows six axes")
            width = int(tensor.dtype.lstrip("INTFPBOL") or 8) // 8
            require(math.prod(static(tensor.shape)) * width < 2**31, "TOSA's level 8K ends a tensor at 2 GB")
        window = [size for name in ("kernel", "stride", "pad", "out_pad") for size in value.attributes.get(name, ())]
        if value.op.endswith("CONV2D"):
            kernel = value.operands()[1].shape[value.op != "DEPTHWISE_CONV2D" :]
            window += [k * d for k, d in zip(static(kernel), value.attributes.get("dilation", (1, 1)))]
        require(max(window, default=0) <= _LARGEST_WINDOW, "TOSA's level 8K ends kernels, strides and padding at 8192")
