"""Small models of each common architecture give eager's results and gradients, with every operator lowered."""

import copy

import pytest
import torch
import transformers

from tests.frameworks.aten.lowering import backend

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
BOTH_STACKS = {
    "d_model": 16,
    **{
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    },
}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
WAVE = {"conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 2], "num_conv_pos_embedding_groups": 2}


def tokens():
    return torch.randint(50, (2, 7))


def text():
    return {"input_ids": tokens(), "attention_mask": (torch.arange(7) < torch.tensor([[7], [5]])).long()}


def labelled_text():
    return {**text(), "labels": tokens(), "use_cache": False}


def images():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def speech():
    return {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": tokens(), "use_cache": False}


MODELS = {
    "BertModel": (text, {**LAYERS, "vocab_size": 50}),
    "ConvNextModel": (images, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "DetrModel": (images, {**BOTH_STACKS, "num_queries": 5, "backbone_config": {"model_type": "resnet", **RESNET}}),
    "Dinov2Model": (images, {**LAYERS, "image_size": 24, "patch_size": 8}),
    "GPT2LMHeadModel": (labelled_text, {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2}),
    "LlamaForCausalLM": (labelled_text, {**LAYERS, "vocab_size": 50, "num_key_value_heads": 1}),
    "MobileNetV2Model": (images, {"depth_multiplier": 0.1, "finegrained_output": False}),
    "ResNetModel": (images, RESNET),
    "SwinModel": (images, {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}),
    "T5ForConditionalGeneration": (
        labelled_text,
        {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0},
    ),
    "ViTModel": (images, {**LAYERS, "image_size": 32, "patch_size": 8}),
    "Wav2Vec2Model": (lambda: {"input_values": torch.randn(2, 200)}, {**LAYERS, **WAVE}),
    "WhisperModel": (speech, {**BOTH_STACKS, "num_mel_bins": 8, "max_source_positions": 10}),
}


def _result_and_gradients(model, run, inputs, narrow):
    with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
        result = run(**inputs)[0].float()
    (result * torch.arange(result.numel()).cos().view(result.shape)).sum().backward()
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return result.detach(), torch.cat([grad.flatten() for grad in grads])


@pytest.mark.parametrize("narrow", [False, True], ids=["f32", "autocast"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_eager(name, narrow):
    torch.manual_seed(0)
    torch.compiler.reset()
    kind, (make_inputs, settings) = getattr(transformers, name), MODELS[name]
    model, inputs = kind(kind.config_class(**settings)).eval(), make_inputs()
    eager, exact = copy.deepcopy(model), copy.deepcopy(model)
    actual = _result_and_gradients(model, torch.compile(model, backend=backend), inputs, narrow)
    rounded = _result_and_gradients(eager, eager, inputs, narrow)
    for ours, theirs, expected in zip(actual, rounded, _result_and_gradients(exact, exact, inputs, False)):
        # Under autocast, the measure is how far eager PyTorch itself strays from f32.
        allowed = 3 * (theirs - expected).norm() + (2**-8 if narrow else 1e-5) * expected.norm()
        assert (ours - expected).norm() <= allowed
