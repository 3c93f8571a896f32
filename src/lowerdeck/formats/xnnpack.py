"""The blob of ExecuTorch's XNNPACK delegate: a 30-byte header, then a FlatBuffer graph."""

import struct

from lowerdeck.formats import reader
from lowerdeck.formats.schema import Enum, Schema, Table

BACKEND_ID = "XnnpackBackend"
NO_ID = 0xFFFFFFFF
NAMED_OFFSET = 2**64 - 1
MOST_EXTERNALS = 4096
# Zeros, magic, header length, graph offset, graph size, constants offset, constants size.
HEADER = struct.Struct("<4x4sHIIIQ")
HEADER_MAGIC = b"XH00"

_ONE, _TWO, _CONV, _POOL, _CAT = "_XNNNode1x1", "_XNNNode2x1", "_XNNNodeConv", "_XNNPooling2D", "_XNNCat"
_PADDING = "padding_top:u32 padding_right:u32 padding_bottom:u32 padding_left:u32"
_IN_OUT = "input_id:u32 output_id:u32 flags:u32"

SCHEMA = Schema(
    b"XN01",
    "XNNGraph",
    tables={
        "XNNGraph": "version:str xnodes:[XNode] xvalues:[XValue] num_externs:u32 input_ids:[u32]"
        " output_ids:[u32] - - constant_data:[ConstantDataOffset]",
        "ConstantDataOffset": "offset:u64 size:u64 named_key:str",
        "XValue": "xvalue_union:XValueUnion",
        "XNNTensorValue": "datatype:XNNDatatype num_dims:u32 dims:[u32] constant_buffer_idx:u32"
        " external_id:u32 flags:u32 id_out:u32",
        "XNNQuantizedTensorValue": "tensor_value:XNNTensorValue quant_params:XNNQuantParams",
        "PerTensorQuant": "scale:f32 zero_point:i32",
        "PerChannelQuant": "scale:[f32] channel_dim:i32 scale_buffer_idx:u32 num_scales:u32",
        "PerChannelGroupQuant": "scale:[f32] channel_dim:i32 group_size:i32 - scale_buffer_idx:u32 num_scales:u32",
        "PerTokenDynamicQuant": "num_nonbatch_dims:i32",
        "XNode": "xnode_union:XNodeUnion debug_handle:u32 output_min_max:OutputMinMax",
        "OutputMinMax": "output_min:f32 output_max:f32",
        _ONE: _IN_OUT,
        _TWO: "input1_id:u32 input2_id:u32 output_id:u32 flags:u32",
        _CAT: "axis:u32 input1_id:u32 input2_id:u32 input3_id:u32 input4_id:u32 output_id:u32 flags:u32 input5_id:u32",
        _CONV: f"{_PADDING} kernel_height:u32 kernel_width:u32 subsampling_height:u32 subsampling_width:u32"
        " dilation_height:u32 dilation_width:u32 group_input_channels:u32 group_output_channels:u32"
        " groups:u32 adjustment_height:u32 adjustment_width:u32 input1_id:u32 filter_id:u32 bias_id:u32"
        " output_id:u32 flags:u32",
        _POOL: f"{_PADDING} pooling_height:u32 pooling_width:u32 stride_height:u32 stride_width:u32"
        f" dilation_height:u32 dilation_width:u32 {_IN_OUT}",
        "XNNArgMaxPooling2d": f"{_PADDING} pooling_height:u32 pooling_width:u32 input_id:u32"
        " output_value_id:u32 output_index_id:u32 flags:u32",
        "XNNFullyConnected": "input1_id:u32 filter_id:u32 bias_id:u32 output_id:u32 flags:u32",
        "XNNStaticTranspose": f"num_dims:u32 perm:[u32] {_IN_OUT}",
        "XNNStaticReshape": f"num_dims:u32 new_shape:[u32] {_IN_OUT}",
        "XNNStaticSlice": f"num_dims:u32 offsets:[u32] sizes:[u32] {_IN_OUT}",
        "XNNStaticConstantPad": f"pre_paddings:[u32] post_paddings:[u32] padding_value:f32 {_IN_OUT}",
        "XNNStaticResizeBilinear2D": f"new_height:u32 new_width:u32 {_IN_OUT}",
        "XNNELU": f"alpha:f32 {_IN_OUT}",
        "XNNLeakyReLU": f"negative_slope:f32 {_IN_OUT}",
    },
    unions={
        "XValueUnion": "XNNTensorValue XNNQuantizedTensorValue",
        "XNNQuantParams": "PerChannelQuant PerTensorQuant PerTokenDynamicQuant PerChannelGroupQuant",
        "XNodeUnion": f"""
            XNNAdd:{_TWO} XNNFullyConnected XNNSoftmax:{_ONE} XNNSigmoid:{_ONE} XNNStaticTranspose
            XNNClamp:{_ONE} XNNConv2d:{_CONV} XNNDiv:{_TWO} XNNStaticResizeBilinear2D XNNStaticConstantPad
            XNNAvgPooling2d:{_POOL} XNNMinimum:{_TWO} XNNDepthwiseConv2d:{_CONV} XNNMaxPooling2d:{_POOL}
            XNNMultiply:{_TWO} XNNSubtract:{_TWO} XNNFloor:{_ONE} XNNConvert:{_ONE}
            XNNGlobalAvgPooling2d:{_ONE} XNNStaticReshape XNNArgMaxPooling2d XNNSquareRoot:{_ONE}
            XNNCeiling:{_ONE} XNNHardswish:{_ONE} XNNLeakyReLU XNNMaximum:{_TWO} XNNNegate:{_ONE}
            XNNSquare:{_ONE} XNNELU XNNAbs:{_ONE} XNNPReLU:{_TWO} XNNConcatenate2:{_CAT}
            XNNConcatenate3:{_CAT} XNNConcatenate4:{_CAT} XNNStaticSlice XNNScaledDotProductAttention
            XNNBatchMatrixMultiply:{_TWO} XNNConcatenate5:{_CAT} XNNConvTranspose2d:{_CONV}
            XNNReciprocalSquareRoot:{_ONE} XNNLog:{_ONE} XNNGelu:{_ONE} XNNTanh:{_ONE} XNNExp:{_ONE}
            XNNSin:{_ONE} XNNCopy:{_ONE} XNNCos:{_ONE}""",
    },
    enums={
        "XNNDatatype": Enum.counting(
            "i16", "invalid fp32 fp16 qint8 quint8 qint32 qcint8 qcint32 qcint4 qdint8 qbint4 qpint8 int32"
        )
    },
)


def decode(blob: memoryview) -> Table:
    if blob[4:8] == HEADER_MAGIC:
        _, _, offset, size, _, _ = HEADER.unpack(reader.span(blob, 0, HEADER.size))
        blob = reader.span(blob, offset, size)
    return reader.read(SCHEMA, blob)
