"""What is in a .pte or .tosa, whoever wrote it, as data that is ready for JSON. It reads no weights."""

import math
import os
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

from lowerdeck.errors import naming
from lowerdeck.formats import ethosu, identify, tosa, xnnpack
from lowerdeck.formats.pte import METADATA_KEY, PteFile
from lowerdeck.formats.reader import DamagedFile
from lowerdeck.formats.schema import Table
from lowerdeck.formats.signature import Preprocessing, Signature, TensorSpec

Record = dict[str, Any]


def describe_file(path: str | os.PathLike[str]) -> Record:
    data = identify.map_file(path)
    with naming(path):
        return describe(data)


def describe(data: memoryview) -> Record:
    contents = identify.read_contents(data)
    common = {"target": contents.target, "file_bytes": len(data)}
    if isinstance(contents.file, PteFile):
        return {"format": "ExecuTorch program", **common, **_Program(contents.file, len(data)).describe(contents)}
    operators, weight_bytes = _tosa_totals(contents.file)
    methods = [_method(name, signature, operators) for name, signature in contents.signatures.items()]
    rest = {"weight_bytes": weight_bytes, "methods": methods, "constants": {}, "kernels": None}
    return {"format": f"TOSA {contents.file.version}", **common, **rest}


def _method(name: str, signature: Signature, operators: Counter[str]) -> Record:
    return {
        "name": name,
        "inputs": [*map(asdict, signature.inputs)],
        "outputs": [*map(asdict, signature.outputs)],
        "preprocessing": None if signature.preprocessing == Preprocessing() else asdict(signature.preprocessing),
        "arena_bytes": None,
        "delegates": [],
        "operators": dict(operators.most_common()),
    }


def _tosa_totals(file: tosa.TosaFile) -> tuple[Counter[str], int]:
    operators = Counter(o.op for o in file.graph.operators if o.op not in ("CONST", "CONST_SHAPE"))
    return operators, sum(len(t.data) for t in file.graph.tensors.values() if t.data and t.dtype != "SHAPE")


def _kernel_name(operator: Table) -> str:
    return ".".join(filter(None, (operator["name"], operator["overload"])))


def _instructions(plan: Table) -> list[tuple[str, Table]]:
    return [instruction["instr_args"] for chain in plan["chains"] for instruction in chain["instructions"]]


def _constant(plan: Table) -> int | float | str | None:
    """The value of a method that only returns one, such as `input0_scale`."""
    if plan["inputs"] or len(plan["outputs"]) != 1 or _instructions(plan):
        return None
    kind, fields = plan["values"][plan["outputs"][0]]["val"]
    value = fields.get(f"{kind.lower()}_val")
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _with_grids(specs: list[TensorSpec], side: str, constants: Record) -> list[TensorSpec]:
    """ExecuTorch's compiler states the scales of integer inputs and outputs in such methods only."""
    return [
        replace(spec, scale=scale, zero_point=constants.get(f"{side}{position}_zp"))
        if spec.scale is None and isinstance(scale := constants.get(f"{side}{position}_scale"), float)
        else spec
        for position, spec in enumerate(specs)
    ]


class _Program:
    def __init__(self, file: PteFile, size: int) -> None:
        self.file = file
        self.unread = size
        self.payloads: dict[tuple[Any, ...], Record] = {}
        self.delegated_weight_bytes = 0

    def describe(self, contents: identify.Contents) -> Record:
        plans = self.file.program["execution_plan"]
        constants = {plan["name"]: value for plan in plans if (value := _constant(plan)) is not None}
        methods = [
            self.method(plan, contents.signatures[plan["name"]], constants if plan["name"] == "forward" else {})
            for plan in plans
            if plan["name"] not in constants and plan["name"] in contents.signatures
        ]
        return {
            "weight_bytes": self.delegated_weight_bytes + self.own_weight_bytes(),
            "methods": methods,
            "constants": constants,
            "kernels": sorted({_kernel_name(operator) for plan in plans for operator in plan["operators"]}),
        }

    def own_weight_bytes(self) -> int:
        """Segments may overlap, where a kernel and a delegate share a weight."""
        program = self.file.program
        indices = [entry["segment_index"] for entry in program["named_data"] if entry["key"] != METADATA_KEY]
        if program["constant_segment"] and len(program["constant_segment"]["offsets"]) > 1:
            indices.append(program["constant_segment"]["segment_index"])
        total = reached = 0
        for size, start in sorted(
            ((len(self.file.segment(index)), program["segments"][index]["offset"]) for index in indices),
            key=lambda extent: extent[1],
        ):
            total += max(start + size - max(start, reached), 0)
            reached = max(reached, start + size)
        return total + sum(len(buffer["storage"]) for buffer in program["constant_buffer"])

    def method(self, plan: Table, signature: Signature, constants: Record) -> Record:
        called = Counter(call["op_index"] for kind, call in _instructions(plan) if kind == "KernelCall")
        if not all(0 <= index < len(plan["operators"]) for index in called):
            raise DamagedFile("it calls an operator that it does not list")
        operators = Counter({_kernel_name(plan["operators"][index]): count for index, count in called.items()})
        signature = replace(
            signature,
            inputs=_with_grids(signature.inputs, "input", constants),
            outputs=_with_grids(signature.outputs, "output", constants),
        )
        return _method(plan["name"], signature, operators) | {
            "arena_bytes": sum(plan["non_const_buffer_sizes"][1:]),
            "delegates": [*map(self.delegate, plan["delegates"])],
        }

    def delegate(self, delegate: Table) -> Record:
        payload = self.file.payload(delegate)
        key = delegate["id"], *delegate["processed"].values()
        if key not in self.payloads:
            self.unread -= len(payload)
            if self.unread < 0:
                raise DamagedFile("its delegates overlap")
            self.payloads[key] = self.payload(delegate["id"], payload)
        specs = {spec["key"]: str(spec["value"][:512], "utf-8", "replace") for spec in delegate["compile_specs"]}
        return {"backend": delegate["id"], "bytes": len(payload), "compile_specs": specs, **self.payloads[key]}

    def payload(self, backend: str, payload: memoryview) -> Record:
        operators: Counter[str] = Counter()
        memory, weight_bytes = {}, 0
        if backend == xnnpack.BACKEND_ID:
            graph = xnnpack.decode(payload)
            operators.update(node["xnode_union"][0].removeprefix("XNN") for node in graph["xnodes"])
            weight_bytes = sum(entry["size"] for entry in graph["constant_data"] if not entry["named_key"])
        elif backend == ethosu.BACKEND_ID:
            blocks = ethosu.decode(payload)
            weight_bytes = len(blocks.get("weight_data", b""))
            scratch = int.from_bytes(blocks.get("scratch_size", b"")[:4], "little")
            memory = {"commands": len(blocks.get("cmd_data", b"")), "weights": weight_bytes, "scratch": scratch}
        elif payload[4:8] == b"TOSA":
            operators, weight_bytes = _tosa_totals(tosa.decode(payload))
        self.delegated_weight_bytes += weight_bytes
        return {"operators": dict(operators.most_common()), "memory_bytes": memory}
