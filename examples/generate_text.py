"""Generate text with DistilGPT-2's published weights, through a running service and through XLA.

pip install -e '.[jax]' huggingface_hub safetensors 'tokenizers<1'
python examples/generate_text.py "The kiln was still warm when"
"""

import argparse
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import hlokiln

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_WIDTH, POSITIONS = 6, 12, 64, 1024


def load_weights():
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    masks = (".attn.bias", ".attn.masked_bias")
    return {name.removeprefix("transformer."): jnp.asarray(x) for name, x in stored.items() if not name.endswith(masks)}


def next_token(weights, cache, tokens, start):
    """Read `tokens`, which begin at position `start`. Return the likeliest next token, and the updated cache."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        centred = x - x.mean(-1, keepdims=True)
        scaled = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    positions = start + jnp.arange(len(tokens))
    x, updated = weights["wte.weight"][tokens] + weights["wpe.weight"][positions], []
    for layer, (keys, values) in enumerate(cache):
        projected = linear(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x))
        query, key, value = projected.reshape(-1, 3, HEADS, HEAD_WIDTH).transpose(1, 2, 0, 3)
        keys = jax.lax.dynamic_update_slice_in_dim(keys, key, start, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(values, value, start, axis=1)
        updated.append((keys, values))
        is_visible = jnp.arange(keys.shape[1]) <= positions[:, None]
        scores = jnp.where(is_visible, jnp.einsum("hqd,hkd->hqk", query, keys) / HEAD_WIDTH**0.5, -jnp.inf)
        attended = jnp.einsum("hqk,hkd->qhd", jax.nn.softmax(scores), values)
        x += linear(f"h.{layer}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(linear(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x)))
        x += linear(f"h.{layer}.mlp.c_proj", hidden)
    return jnp.argmax(weights["wte.weight"] @ norm("ln_f", x[-1]), keepdims=True), updated


def generate(step, weights, prompt, count):
    shape = HEADS, len(prompt) + count, HEAD_WIDTH
    cache = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(LAYERS)]
    tokens, start, generated = np.int32(prompt), 0, []
    for _ in range(count):
        (tokens, cache), start = step(weights, cache, tokens, start), start + len(tokens)
        generated.append(tokens.item())
    return generated


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The kiln was still warm when")
    parser.add_argument("--tokens", type=int, default=32, help="how many tokens to generate")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt = tokenizer.encode(arguments.prompt).ids
    if not prompt or not 0 < arguments.tokens <= POSITIONS - len(prompt):
        parser.error(f"the prompt and --tokens need at least one token each, and at most {POSITIONS} together")

    weights, generated = load_weights(), {}
    for name, jit in (("hlokiln", hlokiln.jit), ("XLA", jax.jit)):
        step = jit(next_token, donate_argnames="cache")
        # The first run is not timed: it compiles one module for the prompt, and one for a single token.
        generate(step, weights, prompt, arguments.tokens)
        start = time.perf_counter()
        generated[name] = generate(step, weights, prompt, arguments.tokens)
        rate = arguments.tokens / (time.perf_counter() - start)
        print(f"{name:8}{rate:7.1f} tokens/s  {tokenizer.decode(prompt + generated[name])!r}")
    if generated["hlokiln"] != generated["XLA"]:
        sys.exit("The tokens differ.")


if __name__ == "__main__":
    main()
