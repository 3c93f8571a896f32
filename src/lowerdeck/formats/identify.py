"""Tells what a file is, and reads the signatures of any .pte or .tosa, other compilers' too."""

import mmap
import os
import stat
from dataclasses import dataclass

from lowerdeck.errors import InputError, naming
from lowerdeck.formats import pte, tosa
from lowerdeck.formats.reader import DamagedFile
from lowerdeck.formats.schema import Table
from lowerdeck.formats.signature import Signature, TensorSpec
from lowerdeck.formats.tosa_schema import NUMPY_NAMES


@dataclass(frozen=True)
class Contents:
    file: pte.PteFile | tosa.TosaFile
    target: str | None
    """None unless lowerdeck wrote the file."""
    signatures: dict[str, Signature]


def map_file(path: str | os.PathLike[str]) -> memoryview:
    """The file's bytes, read only as they are touched."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for its writer
            raise InputError(f"{path} is not a file")
        with open(path, "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is empty") from error


def read_file(path: str | os.PathLike[str], data: memoryview) -> Contents:
    with naming(path):
        return read_contents(data)


def read_contents(data: memoryview) -> Contents:
    file: pte.PteFile | tosa.TosaFile
    if data[4:8] == pte.SCHEMA.identifier:
        file = pte.decode(data)
        metadata = file.metadata()
        signatures = {plan["name"]: _pte_signature(plan) for plan in file.program["execution_plan"]}
    elif data[4:8] == b"TOSA":
        file = tosa.decode(data)
        metadata = file.metadata
        signatures = {"forward": _tosa_signature(file.graph)}
    else:
        raise InputError("the file is neither an ExecuTorch program (.pte) nor a TOSA graph (.tosa)")
    if not signatures or (metadata and not metadata.methods):
        raise DamagedFile("it has no method")
    if any(size < 0 for s in signatures.values() for spec in (*s.inputs, *s.outputs) for size in spec.shape):
        raise DamagedFile("an input or output has a negative size")
    if metadata is None:
        return Contents(file, None, signatures)
    for name, recorded in metadata.methods.items():
        if name not in signatures or _stored(recorded) != _stored(signatures[name]):
            raise DamagedFile("its record of inputs and outputs does not match its graph")
    return Contents(file, metadata.target, metadata.methods)


def _stored(signature: Signature) -> list[list[tuple[tuple[int, ...], str]]]:
    return [[(spec.shape, spec.dtype) for spec in side] for side in (signature.inputs, signature.outputs)]


def _pte_signature(plan: Table) -> Signature:
    def specs(side: str) -> list[TensorSpec]:
        if not all(0 <= index < len(plan["values"]) for index in plan[f"{side}s"]):
            raise DamagedFile(f"an {side} is not among its method's values")
        values = [plan["values"][index]["val"] for index in plan[f"{side}s"]]
        scalars = {"Int": "int64", "Double": "float64", "Bool": "bool"}
        return [
            TensorSpec(
                f"{side}_{position}",
                tuple(value.get("sizes", ())),
                value.get("scalar_type") or scalars[kind],
                layout="channels_last" if value.get("dim_order") == [0, 2, 3, 1] else "contiguous",
            )
            for position, (kind, value) in enumerate(values)
            if kind == "Tensor" or kind in scalars
        ]

    return Signature(specs("input"), specs("output"))


def _tosa_signature(graph: tosa.TosaGraph) -> Signature:
    def spec(name: str) -> TensorSpec:
        tensor = graph.tensors[name]
        return TensorSpec(name, tensor.shape, NUMPY_NAMES.get(tensor.dtype, tensor.dtype.lower()))

    return Signature([*map(spec, graph.inputs)], [*map(spec, graph.outputs)])
