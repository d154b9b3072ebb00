"""The examples, run as a user would. The first run downloads DistilGPT-2 from Hugging Face."""

import ast
import subprocess
import sys

import pytest
import torch
import transformers

import hlokiln
from tests.service.harness import ROOT, environment

MODEL, PROMPT = "distilbert/distilgpt2", "The kiln was still warm when"


def run_example(server, name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    done = subprocess.run(command, env=environment(HLOKILN_URL=server.url), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def reference():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()


def test_the_text_matches_the_reference_implementation(server, reference):
    tokenizer, model = reference
    (tokens,) = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=16, do_sample=False)
    lines = run_example(server, "generate_text.py", PROMPT, "--tokens=16")
    assert [ast.literal_eval(line.partition("tokens/s")[2]) for line in lines] == [tokenizer.decode(tokens)] * 2


def test_the_reference_implementation_itself_compiles(server, reference):
    tokenizer, model = reference
    tokens = tokenizer(PROMPT, return_tensors="pt").input_ids
    ours = hlokiln.jit(model, url=server.url)(tokens, use_cache=False)
    torch.testing.assert_close(ours.logits, model(tokens).logits, rtol=1e-5, atol=1e-4)


def test_the_loss_falls_as_it_does_under_xla(server):
    rows = [[float(word) for word in line.split()[1:]] for line in run_example(server, "train.py")[1:-1]]
    assert rows[-1][0] < rows[0][0] / 10
    assert [ours for ours, _ in rows] == pytest.approx([theirs for _, theirs in rows], rel=1e-3)
