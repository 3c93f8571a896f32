"""What each Ethos-U family cannot run, beyond what TOSA's integer profile already rules out."""

from lowerdeck.errors import require
from lowerdeck.ir.size import static
from lowerdeck.lowering.placement import Value
from lowerdeck.targets.tosa.emitter import Emitter
from lowerdeck.targets.tosa.profile import Profile

LONGEST_AXIS = 65536
_ONLY_ON_U85 = frozenset(
    "EQUAL GREATER GREATER_EQUAL SELECT BITWISE_AND BITWISE_OR BITWISE_XOR BITWISE_NOT LOGICAL_AND LOGICAL_OR"
    " LOGICAL_XOR LOGICAL_NOT LOGICAL_RIGHT_SHIFT INTDIV GATHER REDUCE_ALL REDUCE_ANY REVERSE RESIZE".split()
)


class NpuEmitter(Emitter):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.is_u85 = "u85" in profile.name
        self.family = "Ethos-" + profile.name.split("-")[1].upper()

    def check(self, value: Value) -> None:
        super().check(value)
        if value.op == "RESCALE" and value.dtype == "INT32" and value.operands()[0].dtype in ("INT8", "INT16"):
            # Vela folds a widening into the operator that reads it only if no other does, so none is shared.
            value.attributes["reader"] = object()
        if not self.is_u85:
            self._check_u55(value)

    def _check_u55(self, value: Value) -> None:
        """U65 has the same operators."""
        op, x, attributes = value.op, value.operands()[0], value.attributes
        require(op not in _ONLY_ON_U85, f"{self.family} has no {op}")
        require("BOOL" not in (x.dtype, value.dtype), f"{self.family} has no booleans")
        if op == "ARGMAX":
            fits = attributes["axis"] == len(x.shape) - 1 and x.shape[-1] <= 127 and x.dtype == "INT8"
            require(fits, f"{self.family} finds a maximum only among up to 127 int8 channels")
        require(
            (op, x.dtype) not in (("MATMUL", "INT16"), ("REDUCE_MAX", "INT32")),
            f"{self.family} has no {op} for {x.dtype.lower()}",
        )
        require(op != "REDUCE_MIN", f"{self.family} has no {op}")
        stride, padded = max(attributes.get("stride", (1,))), any(attributes.get("pad", ()))
        if op in ("AVG_POOL2D", "MAX_POOL2D"):
            height, width = attributes["kernel"]
            require(stride <= 3 or not padded, f"{self.family} pads only pools of stride 3 or less")
            require(height <= 256 and height * width <= LONGEST_AXIS, f"its window is too large for {self.family}")
            require(
                op == "MAX_POOL2D" or not padded or max(height, width) <= 8,
                f"{self.family} pads only averages up to 8x8",
            )
        if op.endswith("CONV2D"):
            height, width = static(value.operands()[1].shape[op != "DEPTHWISE_CONV2D" :])[:2]
            require(height <= 64 and height * width <= 4096, f"its kernel is too large for {self.family}")
            require(
                op != "TRANSPOSE_CONV2D" or attributes["stride"] in ((1, 1), (2, 2)),
                f"{self.family} upsamples by 2 only",
            )
