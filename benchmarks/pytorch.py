"""Races `torch.compile(backend="hlokiln")` at training, decoding and serving: python -m benchmarks.pytorch [PART...]

It needs PyTorch and Transformers, and a C++ compiler for Inductor. The shared `inference.py` times forward calls.
"""

import argparse
import copy
import os
import random
import statistics
import tempfile
import time

import torch
import transformers
from torch import nn

from benchmarks.timing import once

ROUNDS = 3


def ours(function):
    return torch.compile(function, backend="hlokiln")


def race(runners):
    """Return each function's median seconds, over rounds in which they take turns, after two calls to warm up."""
    for run in [*runners.values()] * 2:
        run()
    rounds = [{who: once(run)[0] for who, run in runners.items()} for _ in range(ROUNDS)]
    return {who: statistics.median(each[who] for each in rounds) for who in runners}


def training_step(model, wrap, batch):
    model = copy.deepcopy(model).train()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5)
    forward, update = wrap(model), wrap(optimiser.step)

    def step():
        forward(**batch).loss.backward()
        update()
        optimiser.zero_grad()

    return step


def training():
    """A step is the forward pass, the backward pass and AdamW. Each compiler is given the optimiser too."""
    distilbert = transformers.AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 1000}
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    cases = {
        "DistilBERT, 8x128": (distilbert, {"input_ids": torch.randint(1000, 20000, (8, 128))}),
        "ResNet-18, 8x3x224x224": (resnet, {"pixel_values": torch.randn(8, 3, 224, 224)}),
    }
    for name, (model, batch) in cases.items():
        torch.compiler.reset()
        batch["labels"] = torch.randint(0, 2, (8,))
        wraps = {"eager": lambda function: function, "Inductor": torch.compile, "ours": ours}
        seconds = race({who: training_step(model, wrap, batch) for who, wrap in wraps.items()})
        lead = min(seconds["eager"], seconds["Inductor"]) / seconds["ours"]
        print(f"{name}: {', '.join(f'{who} {1e3 * each:.0f} ms' for who, each in seconds.items())}; lead {lead:.2f}x")


class Int8Linear(nn.Module):
    """A linear layer with int8 weights and a scale for each output, as weight-only quantisers make it."""

    def __init__(self, weight, bias):
        super().__init__()
        self.register_buffer("scales", weight.abs().amax(1) / 127)
        self.register_buffer("weight", (weight / self.scales[:, None]).round().to(torch.int8).contiguous())
        self.bias = bias

    def forward(self, x):
        y = nn.functional.linear(x, self.weight.to(x.dtype)) * self.scales
        return y if self.bias is None else y + self.bias


def quantised(model):
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear | transformers.Conv1D):
            weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
            model.set_submodule(name, Int8Linear(weight.detach(), layer.bias))
    return model


def decoding(tokens=48):
    """Times whole calls of `generate`, with the fallback on for the growing cache, as a user has it."""
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    prompt = torch.randint(1000, 20000, (1, 8))
    for cache in ("static", "dynamic"):
        torch.compiler.reset()
        os.environ["HLOKILN_FALLBACK"] = str(int(cache == "dynamic"))
        models = {"eager": model, "ours": copy.deepcopy(model), "ours, int8": quantised(model)}
        for each in list(models.values())[1:]:
            each.forward = ours(each.forward)
        settings["cache_implementation"] = cache
        seconds = race({who: lambda each=each: each.generate(prompt, **settings) for who, each in models.items()})
        rates = (f"{who} {tokens / each:.1f} ({seconds['eager'] / each:.2f}x)" for who, each in seconds.items())
        print(f"GPT-2 with a {cache} cache, tokens a second: {', '.join(rates)}")


@torch.no_grad()
def lengths():
    """Feeds MiniLM 500 sentences of 5 to 64 tokens. Each pass traces the model afresh, which is timed apart."""
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    sentences = [torch.randint(1000, 20000, (1, length)) for length in random.Random(0).choices(range(5, 65), k=500)]
    os.environ["HLOKILN_FALLBACK"] = "1"
    for name in ("eager", "an empty cache", "a warm cache"):
        torch.compiler.reset()
        forward, start = model if name == "eager" else ours(model), time.perf_counter()
        for length in (3, 4):
            forward(torch.ones(1, length, dtype=torch.int64))
        tracing, times = time.perf_counter() - start, [once(lambda: forward(x))[0] for x in sentences]  # noqa: B023
        print(
            f"MiniLM, {name}: {sum(times):.1f} s, the slowest {1e3 * max(times):.0f} ms, after {tracing:.1f} s to start"
        )


def main():
    parts = {part.__name__: part for part in (training, decoding, lengths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"XDG_CACHE_HOME": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        for name in parser.parse_args().parts:
            torch.manual_seed(0)
            os.environ["HLOKILN_FALLBACK"] = "0"
            parts[name]()


if __name__ == "__main__":
    main()
