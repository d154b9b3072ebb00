"""PyTorch's and Transformers' ways of writing attention each become one kernel."""

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

LENGTH = 70


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """A function that counts an opcode in the plans of all that has been compiled."""
    monkeypatch.setenv("HLOKILN_DUMP", str(tmp_path / "dump"))
    return lambda opcode: sum(plan.read_text().count(f" {opcode}(") for plan in tmp_path.glob("dump/*/*-plan.txt"))


@pytest.mark.parametrize("masking", ["causal", "boolean"])
def test_scaled_dot_product_attention_and_its_gradient(fast, kernels, masking):
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(-1)  # The first row is masked entirely.
    options = {"is_causal": True} if masking == "causal" else {"attn_mask": mask}

    def function(q, k, v):
        return scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    arguments = [torch.randn(2, heads, LENGTH, 16, requires_grad=True) for heads in (4, 2, 2)]
    got, want = fast(function)(*arguments), function(*arguments)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), arguments) for each in (got, want)))
    assert [kernels(opcode) for opcode in ("attention", "attention-gradient", "matmul")] == [1, 1, 0]


@pytest.mark.parametrize(("name", "implementation"), [("gemma2", "eager"), ("llama", "sdpa"), ("bert", "eager")])
def test_a_padded_batch_in_transformers(fast, kernels, name, implementation):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 500}
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=1, head_dim=16, use_cache=False, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()
    tokens, is_real = torch.randint(3, 500, (2, LENGTH)), torch.arange(LENGTH) < torch.tensor([[LENGTH], [20]])
    with torch.no_grad():
        got, want = (each(tokens, is_real.long()).last_hidden_state for each in (fast(model), model))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert kernels("attention") == 1
