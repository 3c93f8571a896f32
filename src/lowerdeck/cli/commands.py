"""The commands and their options."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from lowerdeck.cli import arguments
from lowerdeck.cli.arguments import Parsed
from lowerdeck.cli.terminal import printable, say, say_json, say_table
from lowerdeck.errors import InputError, LowerdeckError
from lowerdeck.options import MODES, TARGETS, parse_mode, parse_target

_PATH = click.Path(path_type=Path, readable=False)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
_method_option = click.option("--method", metavar="NAME", help="Which method of a .pte to call.  [default: forward]")


def _preprocessing_options(command: Callable[..., None]) -> Callable[..., None]:
    channels = Parsed(arguments.channel_values)
    for option in (
        click.option("--tokenizer", metavar="NAME", help="Hub name or folder of the tokenizer for text files."),
        click.option("--std", type=channels, metavar="R,G,B", help="Divides images, after --mean."),
        click.option("--mean", type=channels, metavar="R,G,B", help="Subtracted from images scaled to 0..1."),
    ):
        command = option(command)
    return command


class _Commands(click.Group):
    def list_commands(self, _context: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except LowerdeckError as refusal:
            raise click.ClickException(printable(refusal)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="lowerdeck")
def lowerdeck() -> None:
    """Compiles PyTorch models to ExecuTorch (XNNPACK, Ethos-U) and TOSA, and checks the result.

    \b
    Start with:
      lowerdeck demo
      lowerdeck compile timm:resnet18 --target xnnpack --report resnet18.html

    Exit status: 0 done, 1 refused or failed, 2 wrong usage.
    """


@lowerdeck.command()
@click.argument("model")
@click.option("-t", "--target", type=Parsed(parse_target), required=True, metavar="TARGET",
              help="xnnpack, TOSA-1.0+FP, ethos-u55-128, ...; `lowerdeck targets` lists them.")  # fmt: skip
@click.option("-o", "--output", type=_PATH, metavar="FILE",
              help="A .pte, a .tosa, or a C header (.h).  [default: named after the model]")  # fmt: skip
@click.option("-q", "--quantize", metavar="MODE", help=f"{', '.join(MODES)}. Integer-only targets imply int8.")
@click.option("-c", "--calibration", type=_PATH, multiple=True,
              help="Real inputs for int8, int16x8: a folder, images, text, .npy, .npz or .safetensors.")  # fmt: skip
@click.option("--max-samples", type=click.IntRange(1), metavar="N", help="Calibrate on at most N samples.")
@click.option("-i", "--input", "shapes", type=Parsed(arguments.input_shape), multiple=True, metavar="SHAPE[:DTYPE]",
              help="One for each input: 1x3x224x224, 1,128:int64, or with a dynamic axis 1x1..128:int64.")  # fmt: skip
@click.option("--report", type=_PATH, metavar="FILE.html", help="Write the report as one self-contained page.")
@_json_option
@click.option("--precision", type=Parsed(arguments.module_precision), multiple=True, metavar="MODULE=PRECISION",
              help="Hold a module at int8, int16 or float. Repeat for more modules.")  # fmt: skip
@click.option("--quantized-io", is_flag=True, help="Take and return integers, without conversions at the ends.")
@click.option("--nhwc-inputs", is_flag=True, help="Take images as NHWC, as a camera gives them.")
@click.option("--fallback/--no-fallback", default=True, help="Allow ExecuTorch's CPU kernels.  [default: allow]")
@click.option("--verify/--no-verify", default=True, help="Run the file and compare with PyTorch.  [default: verify]")
@click.option("--dump-dir", type=_PATH, metavar="DIR", help="Keep the IR of each stage, and Vela's inputs, here.")
@_preprocessing_options
@click.option("--system-config", metavar="NAME", help="Ethos-U: Vela's system configuration.")
@click.option("--memory-mode", metavar="NAME", help="Ethos-U: Vela's memory mode.")
@click.option("--vela-config", type=_PATH, metavar="FILE.ini", help="Ethos-U: the file that defines those two.")
@click.option("--optimize", type=click.Choice(["speed", "size"]), default="speed",
              help="Ethos-U: fewest cycles, or least SRAM.  [default: speed]")  # fmt: skip
@click.option("--sram-budget", type=Parsed(arguments.byte_size), metavar="BYTES", help="Ethos-U: such as 384K.")
def compile(**options: Any) -> None:
    """Compile a model, verify the file and save it.

    \b
    MODEL is one of:
      model.pt2         saved by torch.export.save
      file.py:function  returns an nn.Module, or (module, example_inputs)
      timm:NAME         a pretrained timm model
      hf:NAME, FOLDER   a Transformers model, from the hub or from disk

    A .pt2 or .py runs as code: compile only those that you trust.
    """
    from lowerdeck.cli.compiling import compile_model

    try:
        parse_mode(options["quantize"], options["target"])
    except InputError as error:
        raise click.BadParameter(str(error), param_hint="'--quantize'") from None
    compile_model(**options)


@lowerdeck.command()
@click.argument("file", type=_PATH)
@click.argument("inputs", type=_PATH, nargs=-1, required=True, metavar="INPUT...")
@click.option("-o", "--output", type=_PATH, metavar="OUT.npz", help="Save the outputs, by name.")
@_method_option
@_preprocessing_options
@_json_option
def run(**options: Any) -> None:
    """Run a .pte or .tosa on its vendor's runtime.

    INPUT is an image, a folder, a text file, or a .npy, .npz or .safetensors of one sample or many. A model with
    several inputs takes one archive that holds them by name, or one .npy for each.
    """
    from lowerdeck.cli.running import run_file

    run_file(**options)


@lowerdeck.command()
@click.argument("file", type=_PATH)
@_json_option
def inspect(file: Path, as_json: bool) -> None:
    """Describe any .pte or .tosa, other compilers' too."""
    from lowerdeck.cli.inspecting import show
    from lowerdeck.formats.describe import describe_file

    (say_json if as_json else show)(describe_file(file))


@lowerdeck.command()
@click.argument("file", type=_PATH)
@click.option("--threads", type=click.IntRange(1, 1024), default=1, metavar="N", help="[default: 1]")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=2.0, metavar="S", help="[default: 2]")
@_method_option
@_json_option
def bench(**options: Any) -> None:
    """Measure warm latency on the stock runtime."""
    from lowerdeck.cli.running import bench_file

    bench_file(**options)


@lowerdeck.command()
@_json_option
def targets(as_json: bool) -> None:
    """List the targets, their modes, and what each needs installed."""
    rows: list[dict[str, Any]] = [
        {
            "name": target.name,
            "file": target.suffix,
            "modes": [*([] if target.integer_only else ["float"]), *target.modes],
            "extra": target.extra,
            "installed": target.is_installed,
        }
        for target in map(parse_target, TARGETS)
    ]
    if as_json:
        return say_json(rows)
    say_table(
        ["Target", "File", "Modes", "Extra"],
        (
            [r["name"], r["file"], ", ".join(r["modes"]), r["extra"] + ("" if r["installed"] else " (not installed)")]
            for r in rows
        ),
    )
    return say("\nNames take any letter case. TOSA profiles and extensions combine, as in TOSA-1.0+INT+FP+int16.")


@lowerdeck.command()
def demo() -> None:
    """Train a small CNN, compile it for each target and run it."""
    from lowerdeck.cli.startup import start_tools

    for target in ("xnnpack", "ethos-u55-128"):
        start_tools(parse_target(target))
    from lowerdeck.cli.demo import run_demo

    run_demo()
