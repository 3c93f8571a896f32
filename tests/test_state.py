"""Buffers and inputs that a model writes to, and methods that share weights and state."""

from itertools import islice

import pytest
import torch
import transformers
from support import Net, assert_matches, eager, example, kernel_calls, sqnr
from torch import nn

import lowerdeck


def accumulate(m, x):
    return m.total.add_(x) * 2


def return_the_old_value(m, x):
    old = m.total.clone()
    m.total.copy_(x)
    return old


def swap(m, x):
    old = m.total.clone()
    m.total.copy_(m.other + x)
    m.other.copy_(old)
    return m.total - m.other


def shift_window(m, x):
    m.total.copy_(torch.cat((m.total[1:], x[:1])))
    return m.total.sum(0)


def write_a_slice(m, x):
    m.total[1] = x[0]
    return m.total + 1


def ring_buffer(m, x):
    m.total.index_copy_(0, m.count % 3, x[:1])
    m.count.add_(1)
    return m.total * 1, m.count


def read_before_writing_by_index(m, x):
    before = m.total.sum(0)
    m.total[m.count] = x[:1]
    return before, m.total


def reassign(m, x):
    m.total = m.total * 0.5 + x
    return m.total


def clear(m, x):
    result = m.total + x
    m.total.zero_()
    return result


WRITERS = [
    *(accumulate, return_the_old_value, swap, shift_window, write_a_slice, ring_buffer),
    *(read_before_writing_by_index, reassign, clear),
]


@pytest.mark.parametrize("body", WRITERS)
def test_buffers_persist_until_reset(body, tmp_path):
    model = Net(body, total=torch.randn(3, 4), other=torch.randn(3, 4), count=torch.tensor([1]))
    inputs = torch.randn(5, 3, 4)
    lowerdeck.compile(model, (inputs[0],)).save(tmp_path / "model.pte")
    program = lowerdeck.load(tmp_path / "model.pte")
    runs = [program.run(x) for x in inputs]
    for x, outputs in zip(inputs, runs):
        assert_matches(outputs, eager(model, x))
    program.reset()
    assert_matches(program.run(inputs[0]), runs[0])


@pytest.mark.parametrize("mode", ["int8", "int8-dynamic", "int4-weights", "fp16"])
def test_quantized_state(mode):
    torch.manual_seed(0)
    parts = {"first": nn.Linear(32, 32), "last": nn.Linear(32, 32), "level": torch.zeros(32)}
    model = Net(lambda m, x: m.last(m.level.lerp_(m.first(x), 0.5)), **parts)
    inputs = torch.randn(40, 32)
    program = lowerdeck.compile(
        model, (inputs[0],), quantize=mode, calibration=list(inputs) if mode == "int8" else None
    )
    for x in inputs[:5]:
        assert sqnr(program.run(x)[0], eager(model, x)[0]) > 15


def test_inputs_are_written():
    def body(x, y):
        x[1].mul_(y)
        return x.sum(0), y.add_(1)

    ours, theirs = ([torch.arange(12.0).view(3, 4), torch.arange(4.0)] for _ in range(2))
    program = lowerdeck.compile(Net(body), tuple(ours))
    assert_matches([*program.run(*ours), *ours], [*body(*theirs), *theirs])


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(128, 128)
        self.register_buffer("memory", torch.zeros(128))

    def forward(self, x):
        return self.linear(x) + self.memory

    def remember(self, rows):
        self.memory.add_(self.linear(rows).sum(0))

    def forget(self):
        self.memory.zero_()


def test_methods_share_weights_and_state():
    model, x, rows = Memory(), torch.randn(128), torch.randn(5, 128)
    remember = lowerdeck.Method((rows[:3],), dynamic_shapes={"rows": {0: torch.export.Dim("rows", max=8)}})
    program = lowerdeck.compile(model, (x,), methods={"remember": remember, "forget": ()})
    assert len(program.data) < 1.5 * model.linear.weight.nbytes
    for method, inputs in (("remember", (rows,)), ("remember", (rows[:2],)), ("forget", ())):
        assert_matches(program.run_method(method, *inputs), eager(getattr(model, method), *inputs))
        assert_matches(program.run(x), eager(model, x))


def test_tosa_refuses_state():
    with pytest.raises(lowerdeck.UnsupportedError, match=r"keeps no state.*'total'"):
        lowerdeck.compile(Net(accumulate, total=torch.zeros(3)), (torch.ones(3),), "TOSA-1.0+FP")


def check_generation(model, prompt, count):
    generate = example("generate")
    program = generate.compile_decoder(model)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=None)
    assert list(islice(generate.greedy(program.run, prompt), count)) == expected[0, len(prompt) :].tolist()
    calls = kernel_calls(program)
    assert calls["aten::index_put_"] == 2 * model.config.num_hidden_layers
    assert not calls.keys() & {"aten::copy_", "aten::index_put", "aten::expand_copy"}


def test_a_decoder_updates_its_cache_in_place():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, initializer_range=0.5, **sizes)
    check_generation(transformers.LlamaForCausalLM(config).eval(), [5, 9, 33, 7, 61], 12)


@pytest.mark.slow
def test_smollm2_generates_as_pytorch_does():
    generate = example("generate")
    prompt = generate.encode(transformers.AutoTokenizer.from_pretrained(generate.MODEL), "Why is the sky blue?")
    check_generation(generate.load_model(), prompt, 32)
