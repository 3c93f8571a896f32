"""Compiles PyTorch's own operator samples and compares what the vendors' runtimes return.

python tests/opinfo.py [--samples N] [--dtype D] [--listed] [--json FILE] [OPERATOR ...]
"""

import argparse
import json
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import asdict, dataclass

import torch
from support import Net, assert_matches, eager, kernel_calls
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import lowerdeck
from lowerdeck.frontend.capture import quietly

TARGETS = ("xnnpack", "TOSA-1.0+FP")
RIGHT, REFUSED, WRONG, CRASHED = "right", "refused", "wrong", "crashed"
DROPS_NAN = "drops NaN"
"""A documented limit: XNNPACK's maximum, minimum and clamp do not pass on a NaN that they are given."""

# The kinds that inference models are made of. An entry matches an operator with all its variants.
KINDS = {
    "convolution": r"conv(_transpose)?\dd",
    "pooling": r"(adaptive_)?(avg|max)_pool\dd",
    "norm": "(batch|group|instance|layer|rms|local_response)_norm normalize",
    "resize": r"interpolate upsample_\w+ pixel_(un)?shuffle channel_shuffle",
    "activation": "relu6? [cs]?elu gelu glu silu mish prelu leaky_relu hard(tanh|swish|sigmoid|shrink) sigmoid tanh"
    " soft(plus|sign|shrink|max|min) log_softmax logsigmoid tanhshrink threshold",
    "reduction": "sum mean prod a?m(ax|in) aminmax arg(max|min) any all (var|std)(_mean)? logsumexp cum(sum|prod)",
    "logic": r"eq ne [gl][te] logical_\w+ bitwise_(and|or|xor|not) where masked_fill isnan isinf isfinite tri[lu]",
    "indexing": "gather scatter(_add|_reduce)? (slice|select)_scatter index_(select|put|add|copy|fill) __getitem__"
    " take take_along_dim embedding one_hot narrow select slice",
    "movement": "pad constant_pad_nd roll flip repeat repeat_interleave tile split split_with_sizes chunk unbind"
    " stack cat permute transpose reshape view expand flatten (un)?squeeze",
    "product": "einsum matmul b?mm addmm baddbmm linear scaled_dot_product_attention",
    "arithmetic": "add sub mul div pow abs neg exp log r?sqrt clamp maximum minimum remainder fmod floor_divide",
    "rounding": "round floor ceil trunc sign float int long bool half byte char short",
}
_LISTED = re.compile("|".join(" ".join(KINDS.values()).split()))
# Their results are whatever the memory held.
_UNDEFINED = re.compile(r"(new_)?empty\w*|resize\w*")


@dataclass
class Outcome:
    operator: str
    sample: int
    target: str
    verdict: str
    detail: str = ""
    on_cpu: bool = False


def is_listed(name):
    return bool(_LISTED.fullmatch(name.removeprefix("nn.functional.").partition(".")[0]))


def operators(dtype):
    supported = (op for op in op_db if dtype in op.supported_dtypes("cpu") and not _UNDEFINED.fullmatch(op.name))
    return {op.full_name: op for op in supported}


def as_model(op, sample):
    """Tensors are inputs, except a layer's parameters, which models keep as constants."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    positions = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    if re.search(r"conv|_norm|linear$|prelu", op.name):
        positions = positions[:1]
    # Some entries are wrapped to reset the seed, which cannot be traced.
    function = op.op
    if "wrapper_set_seed" in getattr(getattr(function, "__code__", None), "co_names", ()):
        function = _resolved(op.name) or function

    def body(*inputs):
        given = dict(zip(positions, inputs))
        first, args, kwargs = pytree.tree_unflatten([given.get(at, x) for at, x in enumerate(leaves)], structure)
        return function(first, *args, **kwargs)

    return Net(body), tuple(leaves[at].detach().clone() for at in positions)


def _resolved(name):
    found = torch
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _judge(exported, inputs, expected, target):
    try:
        program = lowerdeck.compile(exported, inputs, target, verify=False)
    except lowerdeck.LowerdeckError as refusal:
        problems = getattr(refusal, "problems", None)
        return REFUSED, f"{problems[0].operator}: {problems[0].reason}" if problems else str(refusal)
    except Exception as error:
        return CRASHED, f"compiling: {error!r}"
    try:
        actual = program.run(*(x.clone() for x in inputs))
    except lowerdeck.InputError as refusal:  # an int64 that does not fit TOSA's int32
        return REFUSED, str(refusal)
    except Exception as error:
        return CRASHED, f"running: {error!r}"
    scale = max((float(x.nan_to_num(0, 0, 0).abs().median()) for x in expected if _is_real(x)), default=0)
    try:
        assert_matches(actual, expected, 2e-4, absolute=1e-4 * max(scale, 1))
    except AssertionError as error:
        if target == "xnnpack" and any(x.isnan().any() for x in inputs) and _differs_only_at_nan(actual, expected):
            return DROPS_NAN, ""
        return WRONG, " ".join(str(error).split())
    return RIGHT, "", target == "xnnpack" and bool(kernel_calls(program))


def _differs_only_at_nan(actual, expected):
    return all((b.isnan() | torch.isclose(a, b, 2e-4, 1e-4)).all() for a, b in zip(actual, expected))


def _is_real(tensor):
    return tensor.is_floating_point() and tensor.numel()


def samples_of(op, dtype=torch.float32, seed=0):
    with quietly():
        torch.manual_seed(seed)
        return list(op.sample_inputs("cpu", dtype))


def sweep(op, dtype=torch.float32, most=None, seed=0, targets=TARGETS):
    """Samples that PyTorch itself cannot run or export are left out."""
    samples = list(enumerate(samples_of(op, dtype, seed)))
    for index, sample in random.Random(seed).sample(samples, min(most or len(samples), len(samples))):
        try:
            with quietly():
                model, inputs = as_model(op, sample)
                expected = eager(model, *inputs)
                exported = torch.export.export(model, tuple(x.clone() for x in inputs))
        except Exception:
            continue
        for target in targets if inputs else ():
            yield Outcome(op.full_name, index, target, *_judge(exported, inputs, expected, target))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help="regular expressions; all operators by default")
    parser.add_argument("--samples", type=int, help="at most this many for each operator")
    parser.add_argument("--dtype", default="float32", choices=["float32", "int64", "int32", "int8", "uint8", "bool"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--listed", action=argparse.BooleanOptionalAction, help="only, or all but, the listed kinds")
    parser.add_argument("--json", type=argparse.FileType("w"), help="one line for each outcome")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dtype, counts = getattr(torch, options.dtype), Counter()
    for name, op in operators(dtype).items():
        if options.listed not in (None, is_listed(name)) or not re.fullmatch("|".join(options.operators) or ".*", name):
            continue
        for outcome in sweep(op, dtype, options.samples, options.seed):
            counts[outcome.target, "listed" if is_listed(name) else "other", outcome.verdict] += 1
            if options.json:
                print(json.dumps(asdict(outcome)), file=options.json, flush=True)
            if outcome.verdict in (WRONG, CRASHED):
                print(outcome.verdict, name, outcome.sample, outcome.target, outcome.detail[:240], flush=True)
    for key, count in sorted(counts.items()):
        print(*key, count)
    return any(verdict in (WRONG, CRASHED) for _, _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
