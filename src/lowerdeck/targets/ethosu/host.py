"""Runs an Ethos-U program without an NPU.

Its CPU kernel calls run on the stock ExecuTorch runtime, and the graphs given to Vela on Arm's reference model.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from torch import Tensor

from lowerdeck import ops
from lowerdeck.formats.signature import Signature, TensorSpec
from lowerdeck.ir.node import Node, dtype_name
from lowerdeck.ir.size import static
from lowerdeck.pte.method import DelegateCall, Method, Step
from lowerdeck.pte.write import write_pte
from lowerdeck.runtime.sessions import PteSession, TosaSession

_STORED = (ops.Const, ops.Weights, ops.State)


def _specs(nodes: Sequence[Node], mutated: set[Node]) -> list[TensorSpec]:
    return [TensorSpec("", static(n.shape), dtype_name(n.stored_dtype), mutated=n in mutated) for n in nodes]


class HostSession:
    def __init__(self, methods: dict[str, Method]) -> None:
        self._methods = methods
        self._stretches: dict[str, Method] = {}
        self._schedules: dict[str, list[str | tuple[DelegateCall, TosaSession]]] = {}
        for name, method in methods.items():
            schedule = self._schedules[name] = []
            for on_npu, steps in groupby(method.steps, lambda step: isinstance(step, DelegateCall)):
                if not on_npu:
                    schedule.append(self._add_stretch(method, list(steps), []))
                    continue
                for call in steps:
                    assert isinstance(call, DelegateCall)
                    held = [node for node in call.inputs if isinstance(method.aliases.get(node, node), _STORED)]
                    schedule += [self._add_stretch(method, [], held)] if held else []
                    schedule.append((call, TosaSession(call.details.tosa)))
            if held := [
                n for n in method.outputs if isinstance(n, Node) and isinstance(method.aliases.get(n, n), _STORED)
            ]:
                schedule.append(self._add_stretch(method, [], held))
        signatures = {
            name: Signature(_specs(stretch.inputs, stretch.mutated_inputs), [])
            for name, stretch in self._stretches.items()
        }
        self._cpu = PteSession(write_pte(self._stretches, None), signatures) if signatures else None

    def _add_stretch(self, method: Method, steps: list[Step], also_returned: list[Node]) -> str:
        """Consecutive kernel calls, as a method of their own that returns all they compute."""
        made = [node for step in steps for node in step.outputs]
        read = dict.fromkeys(node for step in steps for node in step.reads())
        known = {*made, *method.aliases}
        inputs = [node for node in read if node not in known and not isinstance(node, _STORED)]
        stretch = replace(method, inputs=inputs, outputs=made + also_returned, steps=steps, channels_last=set())
        self._stretches[name := f"stretch{len(self._stretches)}"] = stretch
        return name

    def run(self, method: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        whole = self._methods[method]
        values = {
            node: x.permute(0, 2, 3, 1) if ("input", at) in whole.channels_last else x
            for at, (node, x) in enumerate(zip(whole.inputs, inputs))
        }
        for step in self._schedules[method]:
            if isinstance(step, str):
                assert self._cpu
                stretch = self._stretches[step]
                written = [node for node in stretch.inputs if node in whole.mutated_inputs]
                results = self._cpu.run(step, [values[node] for node in stretch.inputs])
                values |= dict(zip([n for n in (*stretch.outputs, *written) if isinstance(n, Node)], results))
            else:
                call, session = step
                values |= dict(zip(call.outputs, session.run(method, [values[node] for node in call.inputs])))
        outputs = [values[node] for node in whole.outputs if isinstance(node, Node)]
        outputs = [
            x.permute(0, 3, 1, 2) if ("output", at) in whole.channels_last else x for at, x in enumerate(outputs)
        ]
        return outputs + [values[node] for node in whole.inputs if node in whole.mutated_inputs]
