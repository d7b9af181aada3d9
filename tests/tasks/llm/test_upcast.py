import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GPT2Config, GPT2LMHeadModel

from fedloom.dpsgd.together import Together
from fedloom.model import torch_private
from fedloom.tasks.llm import upcast
from fedloom.tasks.llm.pretrained import Lora
from fedloom.tasks.llm.sft import Sft

IDS = torch.arange(4, 28).view(2, 12)


@pytest.fixture(autouse=True)
def plain_cpu(monkeypatch):
    monkeypatch.setattr(torch_private, "has_cpu_kernels", lambda dtype: False)
    monkeypatch.setattr(upcast, "_BLOCK", 700)  # several blocks a weight, the last of them short


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    rates = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1, **rates)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


class Products(TorchDispatchMode):
    """The types in which matrices are multiplied."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__.endswith("mm") or "attention" in func.__name__:
            self.dtypes.add(args[0].dtype)
        return func(*args, **(kwargs or {}))


def loss_of(model, ids):
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits.float()
    return -logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).mean()


def gradient(model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([part.flatten().float() for part in torch.autograd.grad(loss_of(model.train(), IDS), trained)])


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("llama", {"dtype": "bfloat16", "lora": Lora(), "attention": "eager"}),
        ("llama", {"dtype": "bfloat16", "lora": Lora(), "gradient_checkpointing": True}),
        ("llama", {"dtype": "float16"}),
        ("gpt2", {"dtype": "bfloat16"}),
    ],
)
def test_a_16_bit_model_multiplies_in_float32_and_gets_its_gradient(request, tmp_path, source, keys):
    model = Sft(request.getfixturevalue(source), tmp_path, **keys).model()
    exact = gradient(copy.deepcopy(model).float())
    with Products() as products:
        found = gradient(model)

    assert products.dtypes == {torch.float32}
    assert (found - exact).norm() < 0.03 * exact.norm()
    assert model.get_input_embeddings().weight.dtype == getattr(torch, keys["dtype"])
    assert torch_private.innermost_function_mode() is None


def test_the_backward_pass_keeps_no_float32_copy_of_a_weight(llama, tmp_path):
    model = Sft(llama, tmp_path, dtype="bfloat16", lora=Lora()).model()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        loss_of(model, IDS)
    head = model.get_output_embeddings().weight
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() == head.numel()] == [head.data_ptr()]


@pytest.mark.parametrize("lora", [Lora(), None])
def test_dp_sgd_still_taps_each_linear_layer(llama, tmp_path, lora):
    model = Sft(llama, tmp_path, dtype="bfloat16", lora=lora).model()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    together = Together(model, trained, torch.float32)
    gradients = together.gradients(lambda ids: loss_of(model, ids), IDS[:, None], torch.ones(2))
    assert None not in gradients
    assert together.whole_values == sum(weight.numel() for weight in trained if weight.ndim == 1)
