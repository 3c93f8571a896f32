"""Float latency on one thread beside LiteRT and ONNX Runtime, whose converters need their own environment.

python -m venv ENV && ENV/bin/pip install litert-torch onnxruntime onnxscript timm transformers
python benchmarks/other_runtimes.py ENV/bin/python [MODEL...]
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

import models
import torch


def milliseconds(run, seconds=0.3):
    durations, deadline = [], time.perf_counter() + seconds
    while len(durations) < 4 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations[1:])


def litert(model, inputs, folder):
    import litert_torch
    from ai_edge_litert.interpreter import Interpreter

    litert_torch.convert(model, inputs).export(f"{folder}/model.tflite")
    interpreter = Interpreter(f"{folder}/model.tflite", num_threads=1)
    interpreter.allocate_tensors()
    (port,) = interpreter.get_input_details()
    interpreter.set_tensor(port["index"], inputs[0].numpy().astype(port["dtype"]))
    return interpreter.invoke


def onnx_runtime(model, inputs, folder):
    import onnxruntime

    torch.onnx.export(model, inputs, f"{folder}/model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    return lambda: session.run(None, {session.get_inputs()[0].name: inputs[0].numpy()})


def serve():
    """In the other environment: converts each model that is named, and times it on an empty line."""
    runners = []
    with tempfile.TemporaryDirectory() as folder:
        for line in sys.stdin:
            if line.strip():
                runners = [None, None]
                for position, convert in enumerate((litert, onnx_runtime)):
                    with contextlib.suppress(Exception), contextlib.redirect_stdout(sys.stderr):
                        runners[position] = convert(*models.build(line.strip()), folder)
            print("times", *(milliseconds(run) if run else 0 for run in runners), flush=True)


def main(python, *names):
    import measure

    import lowerdeck

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([python, __file__], text=True, **pipes) as other:

        def ask(line):
            print(line, file=other.stdin, flush=True)
            return [*map(float, next(reply for reply in other.stdout if reply.startswith("times")).split()[1:])]

        table = measure.Table("Beside LiteRT, ms", "Beside ONNX Runtime, ms")
        for name in names or models.OTHERS:
            model, inputs = models.build(name)
            run = measure.load(bytes(lowerdeck.compile(model, inputs, verify=False).data))
            ask(name)
            rounds = [[milliseconds(lambda run=run, inputs=inputs: run(*inputs)), *ask("")] for _ in range(3)]
            ours, *theirs = map(statistics.median, zip(*rounds))
            table.add(name, *((ours, duration or None) for duration in theirs))
        table.mean()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:]) if sys.argv[1:] else serve()
