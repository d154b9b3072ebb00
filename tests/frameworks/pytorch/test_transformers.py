"""Models of the Transformers library, used as its documentation shows. The first run downloads them."""

import copy

import pytest
import torch
import transformers

PROMPT = "translate English to German: The kiln was still warm when the potter came back."


def pretrained(kind, name):
    return kind.from_pretrained(name).eval(), transformers.AutoTokenizer.from_pretrained(name)(
        PROMPT, return_tensors="pt"
    )


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=500, num_hidden_layers=2, initializer_range=0.3, **sizes)
    return transformers.LlamaForCausalLM(config).eval(), {"input_ids": torch.randint(3, 500, (2, 7))}


GENERATORS = {
    "GPT-2": lambda: pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "T5": lambda: pretrained(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    "Llama": llama,
}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", GENERATORS)
def test_generate_gives_eagers_tokens(fast, counted, name, cache):
    model, inputs = GENERATORS[name]()
    settings = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "cache_implementation": cache}
    wanted = model.generate(**inputs, **settings)
    model.forward = fast(model.forward)
    assert torch.equal(model.generate(**inputs, **settings), wanted)
    assert counted()["compiled"]


def test_a_growing_cache_does_not_compile_for_each_token(fast, counted, monkeypatch):
    monkeypatch.delenv("HLOKILN_FALLBACK")
    model, inputs = llama()
    wanted = model.generate(**inputs, min_new_tokens=60, max_new_tokens=60, do_sample=False)
    model.forward = fast(model.forward)
    model.generate(**inputs, min_new_tokens=5, max_new_tokens=5, do_sample=False)
    counted()
    assert torch.equal(model.generate(**inputs, min_new_tokens=60, max_new_tokens=60, do_sample=False), wanted)
    gained = counted()
    assert gained["compiled"] < 30 and gained.keys() <= {"compiled", "deferred"}


def test_fine_tuning_follows_eagers_loss_curve(fast):
    name, no_dropout = (
        "distilbert/distilbert-base-uncased",
        {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0},
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, n_layers=2, **no_dropout).train()
    texts = ["A fine pot.", "The glaze cracked, and the whole batch was lost.", "Lovely colours!", "It leaks."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    curves = []
    for each in (fast(copy.deepcopy(model)), model):
        optimiser, losses = torch.optim.AdamW(each.parameters(), 1e-4), []
        for _ in range(8):
            loss = each(**batch, labels=torch.tensor([1, 0, 1, 0])).loss
            optimiser.zero_grad(), loss.backward(), optimiser.step()
            losses.append(loss.item())
        curves.append(losses)
    assert curves[0] == pytest.approx(curves[1], rel=1e-3) and curves[0][-1] < curves[0][0] / 2
