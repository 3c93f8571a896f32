"""The layouts of TOSA 0.80 and 1.0, and where each version keeps an operator's parameters."""

from lowerdeck.formats.schema import Enum, Schema

_OPS_1_0 = """
    UNKNOWN ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D
    CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND
    LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE ABS
    BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN SELECT EQUAL GREATER
    GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE
    REVERSE SLICE TILE TRANSPOSE GATHER SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP
    VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE"""

_OPS_0_80 = """
    UNKNOWN ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FULLY_CONNECTED MATMUL MAX_POOL2D
    TRANSPOSE_CONV2D CLAMP RESERVED SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR
    INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW
    SUB TABLE ABS BITWISE_NOT CEIL CLZ EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SELECT EQUAL GREATER
    GREATER_EQUAL REDUCE_ANY REDUCE_ALL REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE
    REVERSE SLICE TILE TRANSPOSE GATHER SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP
    FFT2D RFFT2D ERF DIM"""

_CONTAINERS = {
    "TosaGraph": "version:Version regions:[TosaRegion]",
    "Version": "_major:i32=-1 _minor:i32=-1 _patch:i32=-1 _draft:bool=1",
    "TosaRegion": "name:str blocks:[TosaBasicBlock]",
    "TosaTensor": "name:str shape:[i32] type:DType data:bytes",
    "TosaOperator": "op:Op attribute:Attribute inputs:[str] outputs:[str]",
}
_BLOCK = "name:str operators:[TosaOperator] tensors:[TosaTensor] inputs:[str] outputs:[str]"
_RESIZE_MODE = Enum.counting("u32", "UNKNOWN NEAREST BILINEAR")
_CONV_1_0 = "pad:[i32] stride:[i32] dilation:[i32] local_bound:bool acc_type:DType"
_NAN = "nan_mode:NanPropagationMode"
_AXIS_ONLY = ("REDUCE_ALL", "REDUCE_ANY", "REDUCE_PRODUCT", "REDUCE_SUM", "CONCAT", "REVERSE")
_AXIS_AND_NAN = ("ARGMAX", "REDUCE_MAX", "REDUCE_MIN")

# In 1.0 each operator has its own attribute table, with the operator's code; we name it after the operator.
V1_0 = Schema(
    b"TOSA",
    "TosaGraph",
    tables={
        **_CONTAINERS,
        "TosaBasicBlock": f"{_BLOCK} shapes:[TosaShape]",
        "TosaShape": "name:str rank:u32 data:bytes",
        **dict.fromkeys(_AXIS_ONLY, "axis:i32"),
        **dict.fromkeys(_AXIS_AND_NAN, f"axis:i32 {_NAN}"),
        **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D"), _CONV_1_0),
        **dict.fromkeys(("MAXIMUM", "MINIMUM"), _NAN),
        "TRANSPOSE_CONV2D": "out_pad:[i32] stride:[i32] local_bound:bool acc_type:DType",
        "AVG_POOL2D": "kernel:[i32] stride:[i32] pad:[i32] acc_type:DType",
        "MAX_POOL2D": f"kernel:[i32] stride:[i32] pad:[i32] {_NAN}",
        "CLAMP": f"min_val:bytes max_val:bytes {_NAN}",
        "ARITHMETIC_RIGHT_SHIFT": "round:bool",
        "TRANSPOSE": "perms:[i32]",
        "RESIZE": "mode:ResizeMode",
        "RESCALE": "scale32:bool rounding_mode:RoundingMode per_channel:bool input_unsigned:bool output_unsigned:bool",
    },
    unions={"Attribute": _OPS_1_0.replace("UNKNOWN", "")},
    enums={
        "Op": Enum.counting("u32", _OPS_1_0),
        "DType": Enum.counting("u32", "UNKNOWN BOOL INT4 INT8 INT16 INT32 INT48 FP32 FP16 BF16 SHAPE FP8E4M3 FP8E5M2"),
        "ResizeMode": _RESIZE_MODE,
        "NanPropagationMode": Enum.counting("u32", "UNKNOWN PROPAGATE IGNORE"),
        "RoundingMode": Enum.counting("u32", "UNKNOWN SINGLE_ROUND INEXACT_ROUND DOUBLE_ROUND"),
    },
)

V0_80 = Schema(
    b"TOSA",
    "TosaGraph",
    tables={
        **_CONTAINERS,
        "TosaBasicBlock": _BLOCK,
        "Pool": "pad:[i32] kernel:[i32] stride:[i32] input_zp:i32 output_zp:i32 accum_dtype:DType",
        "Conv": "pad:[i32] stride:[i32] dilation:[i32] input_zp:i32 weight_zp:i32 local_bound:bool",
        "TransposeConv": "out_pad:[i32] stride:[i32] output_shape:[i32] input_zp:i32 weight_zp:i32 local_bound:bool",
        "Pad": "padding:[i32] pad_const_int:i32 pad_const_fp:bytes",
        "Axis": "axis:i32",
        "Reshape": "new_shape:[i32]",
        "Slice": "start:[i32] size:[i32]",
        "Tile": "multiples:[i32]",
        "Resize": "scale:[i16] offset:[i16] border:[i16] mode:ResizeMode",
        "Clamp": "min_int:i32 max_int:i32 min_fp:bytes max_fp:bytes",
        "Rescale": "input_zp:i32 output_zp:i32 multiplier:[i32] shift:[i32] scale32:bool double_round:bool"
        " per_channel:bool input_unsigned:bool output_unsigned:bool",
        "Mul": "shift:i32",
        "ArithmeticRightShift": "round:bool",
        "Transpose": "perms:[i32]",
        "Table": "table:[i16]",
        "MatMul": "a_zp:i32 b_zp:i32",
        "Negate": "input1_zp:i32 output_zp:i32",
    },
    unions={
        "Attribute": "Pool Conv TransposeConv Pad Axis Reshape Slice Tile Resize Clamp Rescale Mul"
        " ArithmeticRightShift CondIf WhileLoop Transpose Table MatMul FullyConnected Negate Custom FFT RFFT"
    },
    enums={
        "Op": Enum.counting("u32", _OPS_0_80),
        "DType": Enum.counting("u32", "UNKNOWN BOOL UINT8 INT4 INT8 INT16 INT32 INT48 FP32 UINT16 FP16 BF16 SHAPE"),
        "ResizeMode": _RESIZE_MODE,
    },
)

SCHEMAS = {"1.0": V1_0, "0.80": V0_80}

ATTRIBUTE_TABLES_0_80 = {
    **dict.fromkeys(_AXIS_ONLY + _AXIS_AND_NAN, "Axis"),
    **dict.fromkeys(("AVG_POOL2D", "MAX_POOL2D"), "Pool"),
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D"), "Conv"),
    **{
        op: op.title().replace("_", "")
        for op in "PAD RESHAPE SLICE TILE RESIZE CLAMP RESCALE MUL ARITHMETIC_RIGHT_SHIFT TRANSPOSE TABLE".split()
    },
    "NEGATE": "Negate",
    "TRANSPOSE_CONV2D": "TransposeConv",
    "MATMUL": "MatMul",
}

# Parameters that 0.80 keeps as attributes and 1.0 as trailing constant operands, each with its type:
# that of the first or second input, of the output, or a named one.
_CONV_OPERANDS = {"input_zp": "first", "weight_zp": "second"}
OPERANDS_1_0 = {
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D"), _CONV_OPERANDS),
    "AVG_POOL2D": {"input_zp": "first", "output_zp": "output"},
    "MATMUL": {"a_zp": "first", "b_zp": "second"},
    "NEGATE": {"input1_zp": "first", "output_zp": "output"},
    "RESCALE": {"multiplier": "multiplier", "shift": "INT8", "input_zp": "first", "output_zp": "output"},
    "MUL": {"shift": "INT8"},
    "TABLE": {"table": "first"},
    "PAD": {"padding": "SHAPE", "pad_const": "first"},
    "RESHAPE": {"new_shape": "SHAPE"},
    "SLICE": {"start": "SHAPE", "size": "SHAPE"},
    "TILE": {"multiples": "SHAPE"},
    "RESIZE": {"scale": "SHAPE", "offset": "SHAPE", "border": "SHAPE"},
}

NUMPY_NAMES = {
    "BOOL": "bool", "UINT8": "uint8", "INT8": "int8", "INT16": "int16", "UINT16": "uint16", "INT32": "int32",
    "INT48": "int64", "FP16": "float16", "FP32": "float32", "BF16": "bfloat16",
}  # fmt: skip
