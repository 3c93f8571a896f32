"""SmolLM2's tokens per second, from lowerdeck and from ExecuTorch's own LLM exporter.

ExecuTorch's recipe has XNNPACK, its custom attention and cache kernels and, for four bits, 8da4w in
groups of 32. Its files take more than ten minutes to export, and are kept in --folder for later runs.

python benchmarks/generate.py {float,int4-weights} [--threads 1] [--tokens 64] [--folder DIR]
"""

import argparse
import json
import re
import runpy
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from executorch.examples.models.llama.export_llama_lib import export_llama
from executorch.extension.llm.export.config.llm_config import LlmConfig
from executorch.extension.pybindings import portable_lib

from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  # isort: skip
from executorch.kernels import quantized  # noqa: F401  # isort: skip

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py")))
CONTEXT, LONGEST_PROMPT = 1024, 128

EXECUTORCH_NAMES = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    r"self_attn\.(.)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def renamed(key):
    for pattern, replacement in EXECUTORCH_NAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def export_with_executorch(model, mode, path):
    source = model.config
    sizes = {
        "dim": source.hidden_size,
        "hidden_dim": source.intermediate_size,
        "n_heads": source.num_attention_heads,
        "n_kv_heads": source.num_key_value_heads,
        "n_layers": source.num_hidden_layers,
        "norm_eps": source.rms_norm_eps,
        "rope_theta": source.rope_parameters["rope_theta"],
        "vocab_size": source.vocab_size,
        "use_hf_rope": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        config = LlmConfig()
        config.base.checkpoint, config.base.params = f"{folder}/weights.pth", f"{folder}/sizes.json"
        torch.save({renamed(key): value.clone() for key, value in model.state_dict().items()}, config.base.checkpoint)
        Path(config.base.params).write_text(json.dumps(sizes))
        config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
        config.backend.xnnpack.enabled = config.backend.xnnpack.extended_ops = True
        config.export.max_seq_length, config.export.max_context_length = LONGEST_PROMPT, CONTEXT
        config.export.output_name = str(path)
        if mode != "float":
            config.quantization.qmode, config.quantization.group_size = "8da4w", 32
            config.quantization.embedding_quantize = "4,32"
        export_llama(config)


def timed(run, prompt, count):
    """The tokens, then tokens per second in the prompt and after it. Only the runtime's calls are timed."""
    seconds = []

    def call(tokens, visible):
        start = time.perf_counter()
        outputs = run(tokens, visible)
        seconds.append(time.perf_counter() - start)
        return outputs

    tokens = [token for _, token in zip(range(count), example.greedy(call, prompt))]
    return tokens, len(prompt) / seconds[0], (count - 1) / sum(seconds[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["float", "int4-weights"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "lowerdeck-generate"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    portable_lib._unsafe_reset_threadpool(options.threads)
    options.folder.mkdir(parents=True, exist_ok=True)
    paths = {name: options.folder / f"{name}-{options.mode}.pte" for name in ("lowerdeck", "ExecuTorch")}
    model, quantize = example.load_model(), None if options.mode == "float" else options.mode
    example.compile_decoder(model, CONTEXT, LONGEST_PROMPT, quantize=quantize).save(paths["lowerdeck"])
    if not paths["ExecuTorch"].exists():
        export_with_executorch(model, options.mode, paths["ExecuTorch"])

    ours, theirs = (portable_lib._load_for_executorch(str(path)) for path in paths.values())
    runners = [
        lambda tokens, visible: ours.forward((tokens, visible)),
        lambda tokens, visible: theirs.forward((tokens, torch.tensor([visible.shape[1] - visible.shape[0]]))),
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
    prompt = example.encode(tokenizer, "Why is the sky blue?")
    rounds = [[timed(run, prompt, options.tokens) for run in runners] for _ in range(1 + options.rounds)][1:]
    print(f"| {options.mode} | File, MB | Prompt, tokens/s | Generation, tokens/s | Text |\n|---|---|---|---|---|")
    for (name, path), results in zip(paths.items(), zip(*rounds)):
        texts, *speeds = zip(*results)
        reading, writing = map(statistics.median, speeds)
        text = tokenizer.decode(texts[0][:16])
        print(f"| {name} | {path.stat().st_size / 1e6:.0f} | {reading:.0f} | {writing:.1f} | {text!r} |")


if __name__ == "__main__":
    main()
