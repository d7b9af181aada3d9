"""Whatever a user hangs on a model acts under DP-SGD as it does without privacy, or is refused before it costs."""

from pathlib import Path

import pytest
import torch

import fedloom
from fedloom.dpsgd.ledger import releases_in
from fedloom.system.state_folder import find_privacy_folder, state_folder
from support.jobs import PLAIN, merged, weights
from support.unusual import ACTS_THE_SAME, COMPARING, UNFIT
from support.zoo import WORKING, Case, Net

OWN = Path(__file__).parents[1] / "support" / "unusual.py"
TERMS = {"unit": "example", "clip": 1.0, "noise": 1.5, "delta": 1e-5}
NO_NOISE = TERMS | {"clip": 1000, "noise": 1e-13}


def job(kind, **options):
    """Each step takes all of a client's examples."""
    task = {"name": f"{OWN}:Unusual", "kind": kind, **options}
    return merged(PLAIN, {"client": {"epochs": 2, "batch_size": 16}, "rounds": 1, "eval": {"every": 0}}) | {
        "task": task
    }


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("kind", ACTS_THE_SAME)
def test_it_acts_as_without_privacy(train, kind, one_by_one):
    settings = job(kind, one_by_one=one_by_one)
    plain, private = train(settings), train(settings, privacy=NO_NOISE)
    torch.testing.assert_close(weights(private.out), weights(plain.out), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "name", "kept"),
    [
        ("padding", "words.weight", [0]),
        ("padding by function", "words.weight", [3]),
        ("padding in a bag", "words.weight", [0]),
        ("masking hook", "body.weight", [0, 1]),
        ("hook after accumulation", "body.weight", [0, 1]),
        ("frozen", "body.weight", [0, 1, 2, 3]),
        ("tied padding", "words.weight", []),
        ("padding tied by function", "words.weight", []),
    ],
)
def test_noise_leaves_the_rows_alone_that_training_does(train, kind, name, kept):
    start = weights(train(job(kind), rounds=0).out)[name]
    for privacy in (None, TERMS):
        trained = weights(train(job(kind), privacy=privacy).out)[name]
        assert [row for row in range(4) if trained[row].equal(start[row])] == kept


@pytest.mark.parametrize("noise", [lambda x: x + torch.randn_like(x), lambda x: torch.nn.functional.dropout(x, 0.2)])
def test_noise_that_evaluation_keeps_hides_no_comparing_term(train, noise):
    def build():
        return Net(lambda model, x: model.layer(noise(x)), layer=torch.nn.Linear(4, 3))

    def comparing(output, target):
        return torch.nn.functional.cross_entropy(output, target) + output[:, 0].logcumsumexp(0).mean()

    assert train(PLAIN, task=Case(build), privacy=TERMS).history[-1]["epsilon"] > 0
    with pytest.raises(fedloom.InputError, match="the others in its batch"):
        train(PLAIN, task=Case(build, loss=comparing), privacy=TERMS)


def test_class_weights_over_several_labels_of_an_example_are_refused_too(train):
    def loss(output, target):
        return torch.nn.functional.cross_entropy(output, target, torch.tensor([1.0, 9, 3]))

    model = torch.nn.Sequential(torch.nn.Linear(4, 15), torch.nn.Unflatten(1, (3, 5)))
    task = Case(lambda: model, lambda x, y: (x, y.repeat(5)), loss=loss)
    with pytest.raises(fedloom.InputError, match="cancels in a batch of one"):
        train(PLAIN, task=task, privacy=TERMS)


@pytest.mark.filterwarnings("ignore:std.*degrees of freedom")
@pytest.mark.parametrize(("kind", "message"), (dict.fromkeys(COMPARING, "the others in its batch") | UNFIT).items())
def test_it_is_refused_before_anything_is_spent(train, tmp_path, kind, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(job(kind), privacy=TERMS, out=tmp_path / "run")
    assert not any(path.read_bytes() for folder in (tmp_path, state_folder()) for path in folder.rglob("ledger"))


@pytest.mark.parametrize("kind", ["token mean", "token mean in forward", "sum", "dropout", "ignored labels", "ragged"])
def test_a_loss_that_is_made_of_each_examples_own_trains(train, kind):
    assert train(job(kind), privacy=TERMS).history[-1]["epsilon"] > 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["packed", "transformer", "scripted", "two_heads", "dicts", "dataclass", "graph"])
def test_the_trial_passes_ordinary_models_and_batches(train, name):
    settings = job("plain") | {"task": WORKING[name]}
    torch.testing.assert_close(weights(train(settings, privacy=NO_NOISE).out), weights(train(settings).out))


def test_an_extra_loss_that_reads_the_parameters_keeps_its_gradient(train):
    settings = job("plain") | {"algorithm": f"{OWN}:Shrinking"}
    torch.testing.assert_close(weights(train(settings, privacy=NO_NOISE).out), weights(train(settings).out))


@pytest.mark.parametrize("first", [1, 2])
def test_an_extra_loss_that_compares_examples_is_refused_before_its_round_is_paid(train, tmp_path, first):
    settings = job("plain") | {"algorithm": {"name": f"{OWN}:Decorrelating", "first": first}}
    with pytest.raises(fedloom.InputError, match="the others in its batch"):
        train(settings, privacy=TERMS, rounds=2, out=tmp_path / "run")
    assert len(releases_in(find_privacy_folder(tmp_path / "run" / "site" / "privacy"))) == first - 1


def test_a_rotary_embedding_that_sets_its_buffer_for_each_length_trains(train, tmp_path):
    transformers = pytest.importorskip("transformers")
    from support.tiny_llama import save_tiny_llama, write_jsonl

    folder = save_tiny_llama(tmp_path / "model")
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Phi3Config(
        vocab_size=transformers.AutoConfig.from_pretrained(folder).vocab_size,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
        max_position_embeddings=512,
        original_max_position_embeddings=32,
        rope_parameters=rope,
        **sizes,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    write_jsonl(tmp_path / "data.jsonl", [{"prompt": "a b " * count, "completion": "ok"} for count in (1, 40, 2, 30)])
    task = {"name": "sft", "model": str(folder), "data": str(tmp_path / "data.jsonl"), "lora": {"r": 2}}
    assert train(job("plain") | {"task": task}, privacy=TERMS).history[-1]["epsilon"] > 0
