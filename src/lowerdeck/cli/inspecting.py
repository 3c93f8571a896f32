"""`lowerdeck inspect`, as text."""

from typing import Any

from lowerdeck.cli.terminal import say
from lowerdeck.report.text import byte_count

Record = dict[str, Any]


def _tensor(spec: Record) -> str:
    sizes = [*map(str, spec["shape"])]
    for axis in spec["dynamic"]:
        position = (0, 3, 1, 2)[axis["axis"]] if spec["layout"] == "nhwc" else axis["axis"]
        sizes[position] = f"{axis['minimum']}..{sizes[position]}"
    facts = [f"{spec['name']}: {spec['dtype']}[{', '.join(sizes)}]"]
    facts += [spec["layout"]] * (spec["layout"] != "contiguous") + ["written in place"] * spec["mutated"]
    if spec["scale"] is not None:
        facts.append(f"scale {spec['scale']:.9g}, zero point {spec['zero_point']}")
    return ", ".join(facts)


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in counts.items())


def _preprocessing(settings: Record) -> str:
    if settings["tokenizer"]:
        return f"tokenizer {settings['tokenizer']}"
    mean, std = (",".join(f"{value:g}" for value in settings[key]) for key in ("mean", "std"))
    resize = f"{settings['interpolation']} resize{'' if settings['keep_aspect'] else ' to fill'}"
    return f"{resize}, centre crop of {settings['crop_fraction']:g}, scale to 0..1, mean {mean}, std {std}"


def _method(method: Record) -> list[tuple[str, str]]:
    rows = [(side[:-1], _tensor(spec)) for side in ("inputs", "outputs") for spec in method[side]]
    if method["preprocessing"]:
        rows.append(("prepare", _preprocessing(method["preprocessing"])))
    if method["arena_bytes"] is not None:
        rows.append(("arena", byte_count(method["arena_bytes"])))
    for delegate in method["delegates"]:
        facts = [f"{delegate['backend']}, {byte_count(delegate['bytes'])}"]
        facts += [f"{key} {byte_count(size)}" for key, size in delegate["memory_bytes"].items()]
        rows.append(("delegate", ", ".join(facts)))
        rows += [("", f"{key}: {value}") for key, value in delegate["compile_specs"].items() if value]
        rows += [("", _counts(delegate["operators"]))] * bool(delegate["operators"])
    return rows + [("operators", _counts(method["operators"]))] * bool(method["operators"])


def show(file: Record) -> None:
    made_for = f", compiled by lowerdeck for {file['target']}" if file["target"] else ""
    lines = [
        f"{file['format']}{made_for}: {byte_count(file['file_bytes'])}, weights {byte_count(file['weight_bytes'])}"
    ]
    for method in file["methods"]:
        lines += ["", method["name"], *(f"  {label:<10}{text}" for label, text in _method(method))]
    if file["constants"]:
        lines += ["", "Methods that return a constant", *(f"  {name}: {v}" for name, v in file["constants"].items())]
    if file["kernels"] is not None:
        lines += ["", "CPU kernels that the app must link", *(f"  {name}" for name in file["kernels"] or ["none"])]
    say("\n".join(lines))
