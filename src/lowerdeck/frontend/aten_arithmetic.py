"""Importers of elementwise operators, casts and checks."""

import math
from typing import Any

import torch

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.frontend.registry import Call, importer, require_eval_mode
from lowerdeck.ir.node import Node, Operand
from lowerdeck.ops import Clamp, Unary, binary, cast, where

_BINARY_KINDS = {
    "mul": "mul", "true_divide": "div", "maximum": "max", "minimum": "min", "remainder": "remainder",
    "fmod": "fmod", "floor_divide": "floordiv", "atan2": "atan2",
    **{name: kind for kind in ("and", "or", "xor") for name in (f"bitwise_{kind}", f"__{kind}__")},
    "bitwise_left_shift": "lshift", "__lshift__": "lshift", "bitwise_right_shift": "rshift", "__rshift__": "rshift",
}  # fmt: skip


@importer(
    "abs neg exp log sqrt rsqrt reciprocal sin cos tan tanh sigmoid erf square sign asin acos atan sinh cosh"
    " asinh acosh atanh expm1 log1p silu hardswish hardsigmoid"
)
def unary(x: Node, call: Call) -> Node:
    return Unary(call.name, cast(x, call.dtype))


@importer("floor ceil trunc round")
def rounding(x: Node, call: Call, decimals: int = 0) -> Node:
    if decimals:
        return Unary("round", x * 10.0**decimals) / 10.0**decimals
    return Unary(call.name, x) if x.is_float else x


@importer("log2 log10")
def logarithm(x: Node, call: Call) -> Node:
    return Unary("log", cast(x, call.dtype)) * (1 / math.log(int(call.name[3:])))


@importer("exp2")
def exp2(x: Node) -> Node:
    return Unary("exp", x * math.log(2))


@importer("erfc")
def erfc(x: Node, call: Call) -> Node:
    return 1 - Unary("erf", cast(x, call.dtype))


@importer("isnan")
def isnan(x: Node) -> Node:
    return Unary("isnan", x) if x.is_float else ops.full(x.shape, False, torch.bool)


@importer("isinf")
def isinf(x: Node) -> Node:
    return binary("eq", Unary("abs", x), math.inf) if x.is_float else ops.full(x.shape, False, torch.bool)


@importer(" ".join(_BINARY_KINDS))
def arithmetic(x: Operand, other: Operand, call: Call) -> Node:
    return binary(_BINARY_KINDS[call.name], cast(x, call.dtype), cast(other, call.dtype))


@importer("add sub rsub")
def add(x: Operand, other: Operand, call: Call, alpha: Operand = 1) -> Node:
    a, b = (other, x) if call.name == "rsub" else (x, other)
    return binary(call.name[-3:], cast(a, call.dtype), cast(b, call.dtype) * cast(alpha, call.dtype))


@importer("div")
def div(x: Operand, other: Operand, call: Call, rounding_mode: str | None = None) -> Node:
    return binary(f"{rounding_mode or ''}div", cast(x, call.dtype), cast(other, call.dtype))


@importer("pow")
def power(x: Operand, exponent: Operand, call: Call) -> Node:
    if exponent == 0:
        return ops.full(call.shape, 1, call.dtype)
    if isinstance(x, float | int) and x > 0 and call.dtype.is_floating_point:
        return Unary("exp", cast(exponent, call.dtype) * math.log(x))
    return binary("pow", cast(x, call.dtype), cast(exponent, call.dtype))


@importer("eq ne gt ge lt le")
def compare(x: Node, other: Operand, call: Call) -> Node:
    if call.name in ("lt", "le"):
        return binary("g" + call.name[1], other, x)
    return Unary("not", binary("eq", x, other)) if call.name == "ne" else binary(call.name, x, other)


@importer("logical_and logical_or logical_xor")
def logical(x: Node, other: Node, call: Call) -> Node:
    return binary(call.name.removeprefix("logical_"), cast(x, torch.bool), cast(other, torch.bool))


@importer("logical_not bitwise_not")
def invert(x: Node, call: Call) -> Node:
    return Unary("not", cast(x, torch.bool) if call.name == "logical_not" else x)


@importer("where")
def select(condition: Node, x: Operand, other: Operand, call: Call) -> Node:
    return where(cast(condition, torch.bool), cast(x, call.dtype), cast(other, call.dtype))


@importer("masked_fill")
def masked_fill(x: Node, mask: Node, value: Operand) -> Node:
    return where(cast(mask, torch.bool), cast(value, x.dtype), x)


@importer("clamp clip clamp_min clamp_max")
def clamp(x: Node, call: Call, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = cast(x, call.dtype)
    x = x if min is None else binary("max", x, cast(min, call.dtype))
    return x if max is None else binary("min", x, cast(max, call.dtype))


@importer("relu relu6 hardtanh")
def rectify(x: Node, call: Call, min_val: float = 0, max_val: float = math.inf) -> Node:
    return clamp(x, call, min_val, 6 if call.name == "relu6" else max_val if max_val < math.inf else None)


@importer("gelu")
def gelu(x: Node, approximate: str) -> Node:
    return Unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


@importer("leaky_relu")
def leaky_relu(x: Node, negative_slope: float) -> Node:
    return binary("prelu", x, float(negative_slope))


@importer("prelu")
def prelu(x: Node, weight: Node) -> Node:
    return binary("prelu", x, ops.reshape(weight, (-1,) + (1,) * (x.rank - 2) if x.rank else ()))


@importer("elu")
def elu(x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    require(input_scale > 0, "its input scale is not positive")
    return ops.Elu(x * input_scale, alpha * input_scale) * (scale / input_scale)


@importer("celu")
def celu(x: Node, alpha: float) -> Node:
    return elu(x, alpha, 1, 1 / alpha)


@importer("softplus")
def softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    require(threshold >= 15, "its threshold changes the result")
    scaled = x * beta
    # log(1 + exp(-|x|)) is -log(sigmoid(|x|)), which XNNPACK has.
    return (ops.relu(scaled) - Unary("log", Unary("sigmoid", Unary("abs", scaled)))) / beta


@importer("mish")
def mish(x: Node) -> Node:
    grown = Unary("exp", Clamp(x, (-math.inf, 20)))
    numerator = grown * (grown + 2)
    return x * (numerator / (numerator + 2))


@importer("log_sigmoid")
def log_sigmoid(x: Node) -> Node:
    return softplus(x, beta=-1)


@importer("to _to_copy type_as prims::convert_element_type", unused="dtype other copy")
def convert(call: Call, x: Node | None = None, a: Node | None = None) -> Node:
    converted = cast(x or a or 0, call.dtype)
    examples = call.examples
    wanted = examples.get("dtype") or getattr(examples.get("other"), "dtype", None)
    if call.keeps_half_rounding and wanted in (torch.float16, torch.bfloat16):
        return ops.Cast(ops.Cast(converted, wanted), call.dtype)
    return converted


@importer("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(x: Node, p: float, train: bool) -> Node:
    require_eval_mode(not train or p == 0)
    return x


@importer("_assert_tensor_metadata", unused="a size stride dtype")
@importer("_assert_async", unused="x assert_msg")
@importer("sym_constrain_range sym_constrain_range_for_size", unused="size min max")
def check() -> None:
    return None


@importer("_assert_scalar", unused="assert_msg")
def check_sizes(x: Any) -> None:
    require(x is True or isinstance(x, Node), "the model asserts something that the declared shapes break")


@importer("item _local_scalar_dense")
def item(x: Node) -> Node:
    return ops.reshape(x, ())
