"""The ExecuTorch program file: a FlatBuffer, an extended header, and data segments after them."""

import struct
from dataclasses import dataclass

from lowerdeck.formats import reader
from lowerdeck.formats.schema import Enum, Schema, Table
from lowerdeck.formats.signature import Metadata

METADATA_KEY = "lowerdeck.metadata"
HEADER = struct.Struct("<4sIQQQ")  # magic, header length, program size, segment base, segment data size
HEADER_MAGIC = b"eh00"

SCALAR_TYPES = {
    "uint8": 0, "int8": 1, "int16": 2, "int32": 3, "int64": 4, "float16": 5, "float32": 6, "float64": 7,
    "bool": 11, "bfloat16": 15, "uint16": 27,
}  # fmt: skip

SCHEMA = Schema(
    b"ET12",
    "Program",
    tables={
        "Program": "version:u32 execution_plan:[ExecutionPlan] constant_buffer:[Buffer]"
        " backend_delegate_data:[BackendDelegateInlineData] segments:[DataSegment]"
        " constant_segment:SubsegmentOffsets mutable_data_segments:[SubsegmentOffsets] named_data:[NamedData]",
        "ExecutionPlan": "name:str - values:[EValue] inputs:[i32] outputs:[i32] chains:[Chain]"
        " operators:[Operator] delegates:[BackendDelegate] non_const_buffer_sizes:[i64]",
        "Chain": "inputs:[i32] outputs:[i32] instructions:[Instruction]",
        "Instruction": "instr_args:InstructionArguments",
        "KernelCall": "op_index:i32 args:[i32]",
        "DelegateCall": "delegate_index:i32 args:[i32]",
        "Operator": "name:str overload:str",
        "BackendDelegate": "id:str processed:BackendDelegateDataReference compile_specs:[CompileSpec]",
        "BackendDelegateDataReference": "location:DataLocation index:u32",
        "CompileSpec": "key:str value:bytes",
        "EValue": "val:KernelTypes",
        "Tensor": "scalar_type:ScalarType storage_offset:i32 sizes:[i32] dim_order:[u8] requires_grad:bool"
        " data_buffer_idx:u32 allocation_info:AllocationDetails layout:i8 shape_dynamism:TensorShapeDynamism"
        " extra_tensor_info:ExtraTensorInfo",
        "AllocationDetails": "memory_id:u32 memory_offset_low:u32 memory_offset_high:u32",
        "ExtraTensorInfo": "mutable_data_segments_idx:u64 fully_qualified_name:str",
        "Int": "int_val:i64",
        "Bool": "bool_val:bool",
        "Double": "double_val:f64",
        "String": "string_val:str",
        "IntList": "items:[i64]",
        "DoubleList": "items:[f64]",
        "BoolList": "items:[bool]",
        "TensorList": "items:[i32]",
        "OptionalTensorList": "items:[i32]",
        "Buffer": "storage:bytes",
        "BackendDelegateInlineData": "data:bytes",
        "DataSegment": "offset:u64 size:u64",
        "SubsegmentOffsets": "segment_index:u32 offsets:[u64]",
        "NamedData": "key:str segment_index:u32",
    },
    unions={
        "KernelTypes": "Null Int Bool Double Tensor String IntList DoubleList BoolList TensorList OptionalTensorList",
        "InstructionArguments": "KernelCall DelegateCall MoveCall JumpFalseCall FreeCall",
    },
    enums={
        "ScalarType": Enum("i8", SCALAR_TYPES),
        "DataLocation": Enum.counting("i8", "INLINE SEGMENT"),
        "TensorShapeDynamism": Enum.counting("i8", "STATIC DYNAMIC_BOUND DYNAMIC_UNBOUND"),
    },
)


@dataclass(frozen=True)
class PteFile:
    program: Table
    segments: list[memoryview]

    def segment(self, index: int) -> memoryview:
        if index >= len(self.segments):
            raise reader.DamagedFile(f"it has no segment {index}")
        return self.segments[index]

    def named_data(self) -> dict[str, memoryview]:
        return {entry["key"]: self.segment(entry["segment_index"]) for entry in self.program["named_data"]}

    def payload(self, delegate: Table) -> memoryview:
        reference, inline = delegate["processed"], self.program["backend_delegate_data"]
        if reference and reference["location"] == "SEGMENT":
            return self.segment(reference["index"])
        if not reference or reference["index"] >= len(inline):
            raise reader.DamagedFile("a delegate has no data")
        return memoryview(inline[reference["index"]]["data"])

    def metadata(self) -> Metadata | None:
        data = self.named_data().get(METADATA_KEY)
        return None if data is None else Metadata.decode(data)


def decode(data: memoryview) -> PteFile:
    base = 0
    if data[8:12] == HEADER_MAGIC:
        base = HEADER.unpack(reader.span(data, 8, HEADER.size))[3]
    program = reader.read(SCHEMA, data)
    segments = [
        reader.span(data, base + entry["offset"], entry["size"]) if entry["size"] else data[:0]
        for entry in program["segments"]
    ]
    return PteFile(program, segments)
