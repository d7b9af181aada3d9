import logging
import math

import pytest
import torch

from fedloom.errors import InputError
from fedloom.program import contradictions
from fedloom.tasks.llm import scoring
from fedloom.tasks.llm.dpo import Dpo
from fedloom.tasks.llm.generation import generate_answers, rouge_l
from fedloom.tasks.llm.routers import Passes
from fedloom.tasks.llm.sft import Sft
from support.tiny_llama import instructions, write_jsonl


@pytest.fixture
def task(llama, tmp_path):
    return Sft(llama, write_jsonl(tmp_path / "a.jsonl", instructions(6)))


def test_log_probabilities_by_hand():
    class Bigram(torch.nn.Module):
        def forward(self, input_ids, **_):
            self.logits = torch.tensor([[0.5, 0.25, 0.25], [0.1, 0.2, 0.7], [0.6, 0.3, 0.1]]).log()[input_ids]
            return self

    ids = torch.tensor([[0, 1, 2, 0], [2, 2, 1, 0]])
    counted = torch.tensor([[0, 0, 1, 1], [0, 1, 1, 0]]).bool()
    assert scoring.token_log_probs(Passes(Bigram()), ids, counted).exp().tolist() == pytest.approx([0.7, 0.6, 0.1, 0.3])
    assert scoring.answer_log_probs(Passes(Bigram()), ids, counted).exp().tolist() == pytest.approx([0.42, 0.03])


def test_loss_and_metric_by_hand(task):
    output, ends = -torch.tensor([1.0, 2.0, 9.0]), torch.tensor([False, False, True])
    metric = task.metrics()["loss_without_end"]
    assert (task.loss(output, ends), task.count(ends)) == (4, 3)
    assert metric.compute(metric.stats(output, ends) + metric.stats(output[:1], ends[:1])) == pytest.approx(4 / 3)
    assert metric.compute(metric.stats(output[2:], ends[2:])) == 0


@pytest.mark.parametrize("training", [True, False])
def test_the_loss_is_transformers_own_on_the_answers(task, training, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_TOKENS", 50)
    model, items = task.model(), task.clients()["a"].items
    with torch.set_grad_enabled(training):
        output, ends = task.forward(model, task.collate(items))

    total = 0
    for (row,) in items:
        ids = torch.tensor(row.ids).long()[None]
        total += model(ids, labels=ids.masked_fill(~torch.tensor(row.counted), -100)).loss * row.counted.sum()
    answer_words = sum(len(record["response"].split()) for record in instructions(6))
    assert (task.count(ends), ends.sum()) == (answer_words + 6, 6)
    assert task.loss(output, ends).item() == pytest.approx(total.item() / (answer_words + 6), rel=1e-6)


def test_a_model_that_knows_nothing_scores_the_log_of_its_vocabulary(llama, task):
    task = Sft(llama, task.corpus.data, dtype="bfloat16")
    model = task.model()
    torch.nn.init.zeros_(model.model.norm.weight)
    loss = task.loss(*task.forward(model, task.collate(task.clients()["a"].items)))
    assert loss.item() == pytest.approx(math.log(model.config.vocab_size), rel=1e-6)  # bf16 would miss this


def test_only_answers_get_logits_and_an_evaluation_gets_them_in_parts(task, monkeypatch):
    model, rows = task.model(), []
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:-1].numel()))
    monkeypatch.setattr(scoring, "MAX_TOKENS", 1)
    with torch.no_grad():
        task.forward(model, task.collate(task.clients()["a"].items))
    assert rows == [len(record["response"].split()) + 1 for record in instructions(6)]


def test_cut_and_dropped_examples_are_reported(llama, tmp_path, caplog):
    records = [{"prompt": "cat", "response": answer} for answer in ("red", "", "red " * 40, None, "</s>")]
    task = Sft(llama, write_jsonl(tmp_path / "a.jsonl", records), max_length=32)
    with caplog.at_level(logging.INFO):
        assert len(task.clients()["a"]) == 2
    assert caplog.messages == [
        "training data: 2 examples, 1 cut to 32 tokens, 3 dropped; "
        f"3 for an empty answer (first: {tmp_path / 'a.jsonl'}, line 2)."
    ]
    with pytest.raises(InputError, match=r"1 for an empty answer.*Nothing is left"):
        Sft(llama, write_jsonl(tmp_path / "b.jsonl", records[1:2])).clients()


def test_validation_data_is_taken_out_of_each_clients_own(llama, tmp_path):
    records = [{"prompt": "cat " * size, "response": "red"} for size in range(1, 21)]
    write_jsonl(tmp_path / "large.jsonl", records), write_jsonl(tmp_path / "single.jsonl", records[:1])
    task = Sft(llama, tmp_path, validation=0.25, max_examples=12)
    training, held = (
        {len(row.ids) for (row,) in data} for data in (task.clients()["large"], task.validation_data("large"))
    )
    assert (len(training), len(held), training & held) == (9, 3, set())
    assert (len(task.clients()["single"]), task.validation_data("single")) == (1, None)


def test_dropped_examples_do_not_empty_a_validation_set(llama, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", instructions(2) + [{"prompt": "cat", "response": ""}] * 30)
    write_jsonl(tmp_path / "b.jsonl", [{"prompt": "cat", "response": ""}])
    task = Sft(llama, tmp_path, validation=0.01)
    assert (len(task.clients()["a"]), len(task.validation_data("a"))) == (1, 1)
    assert (len(task.clients()["b"]), task.validation_data("b")) == (0, None)


def test_generation_is_greedy_whatever_the_batch(task):
    model, chat = task.model().eval(), task.chat
    chat.max_length = 20
    prompts = [chat.prompt(example, 6) for example in task.corpus.clients().load()["a"]] + [
        [0, 9],
        list(range(4, 21)),
    ]
    expected = []
    for prompt in prompts:
        said = []
        while len(said) < 6 and len(prompt + said) < 20:
            said.append(model(torch.tensor([prompt + said])).logits[0, -1].argmax().item())
        expected.append(said)
    stop = expected[0][3]
    expected = [said[: said.index(stop)] if stop in said else said for said in expected]
    answers = generate_answers(model, chat, prompts, [stop], max_new_tokens=6, batch_size=4)
    assert answers == chat.tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_rouge_l_by_hand():
    # The longest common subsequence, "the cat ran", has 3 of the answer's 4 words and 3 of the reference's 6.
    assert rouge_l(["The cats never ran."], [["a dog", "the big cat ran off home"]]) == pytest.approx(0.6)
    assert rouge_l(["", "yes"], [["no"], ["Yes!"]]) == 0.5


@pytest.mark.parametrize("task", [Sft, Dpo])
def test_a_site_with_another_chat_template_contradicts_the_master(task):
    assert "chat_template" in contradictions(task, {"chat_template": "one"}, {"chat_template": "another"})
    assert not contradictions(task, {"chat_template": "one", "data": "a"}, {"chat_template": "one", "data": "b"})
