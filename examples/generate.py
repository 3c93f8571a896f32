"""Generates text with SmolLM2 from one .pte, which keeps its KV cache as state.

python examples/generate.py "Why is the sky blue?" [--quantize int4-weights]
"""

import argparse

import torch
import transformers
from torch import nn
from torch.export import Dim

import lowerdeck

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder(nn.Module):
    """Takes new tokens and which of all tokens so far each may see; returns the logits that follow the last.

    Buffers that `forward` changes become state. Attention reads only the filled part of the cache.
    """

    def __init__(self, model, context):
        super().__init__()
        self.model = model
        config = model.config
        shape = (1, config.num_key_value_heads, context, config.head_dim)
        for layer in range(config.num_hidden_layers):
            self.register_buffer(f"keys_{layer}", torch.zeros(shape))
            self.register_buffer(f"values_{layer}", torch.zeros(shape))

    def forward(self, tokens, visible):
        positions = visible.sum(1) - 1
        return self.model(
            tokens,
            attention_mask=visible[None, None],
            position_ids=positions[None],
            past_key_values=Cache(self, positions, visible.shape[1]),
            logits_to_keep=1,
        ).logits[0, 0]


class Cache:
    def __init__(self, decoder, positions, filled):
        self.decoder, self.positions, self.filled = decoder, positions, filled

    def update(self, keys, values, layer, *_, **__):
        return [
            getattr(self.decoder, f"{name}_{layer}").index_copy_(2, self.positions, new)[:, :, : self.filled]
            for name, new in (("keys", keys), ("values", values))
        ]


def load_model():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def compile_decoder(model, context=256, longest_prompt=128, **options):
    new, filled = Dim("new", min=1, max=longest_prompt), Dim("filled", min=1, max=context - 1)
    example = torch.tensor([[1, 9, 27, 81]]), causal_mask(4, 6)
    return lowerdeck.compile(
        Decoder(model, context), example, dynamic_shapes=({1: new}, {0: new, 1: filled}), **options
    )


def causal_mask(new, filled):
    return torch.ones(new, filled, dtype=torch.bool).tril(filled - new)


def encode(tokenizer, question):
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def greedy(run, prompt):
    """Reads the whole prompt in one call, then one token a call."""
    tokens, seen = prompt, 0
    while True:
        seen += len(tokens)
        (logits,) = run(torch.tensor([tokens]), causal_mask(len(tokens), seen))
        tokens = [int(logits.argmax())]
        yield tokens[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--quantize", choices=["int8-dynamic", "int4-weights"])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--output", default="smollm2.pte")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = encode(tokenizer, options.question)
    context = max(256, len(prompt) + options.tokens + 1)
    compile_decoder(load_model(), context, max(128, len(prompt)), quantize=options.quantize).save(options.output)

    program = lowerdeck.load(options.output)
    for _, token in zip(range(options.tokens), greedy(program.run, prompt)):
        if token == tokenizer.eos_token_id:
            break
        print(tokenizer.decode(token), end="", flush=True)
    print()


if __name__ == "__main__":
    main()
