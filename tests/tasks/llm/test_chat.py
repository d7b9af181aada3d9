import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.datasets.conversations import Conversation
from fedloom.errors import InputError
from fedloom.tasks.llm.chat import Chat
from support.tiny_llama import WORDS, tiny_tokenizer

JOINED = "{% for message in messages %}{{ message.content }}{% endfor %}"


def talk(*turns, answers):
    roles = ["user", "assistant"] * len(turns)
    prompt = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return Conversation(prompt, answers, {}, "a.jsonl, line 3")


def shown(chat, tokens):
    """The text, with what counts in brackets."""
    edges = np.flatnonzero(np.diff(tokens.counted)) + 1
    texts = [chat.tokenizer.decode(part) for part in np.split(tokens.ids, edges)]
    return "".join(f"[{text}]" if at % 2 else text for at, text in enumerate(texts))


def test_every_answer_counts_with_the_end_token_of_the_template():
    chat = Chat(tiny_tokenizer(), 100)
    assert shown(chat, chat.example(talk("cat", "cat", "dog", answers=("blue",)))) == (
        "<s><turn>user\ncat<end>\n<turn>assistant\n[cat<end>]\n<turn>user\ndog<end>\n<turn>assistant\n[blue<end>]"
    )


@pytest.mark.parametrize("start", ["<s>", ""])
def test_a_model_without_a_template_gets_a_plain_one(start):
    chat = Chat(tiny_tokenizer(None, start_token=bool(start)), 100)
    assert shown(chat, chat.example(talk("cat", "red", "dog", answers=("blue",)))) == (
        f"{start}\n\nHuman: cat\n\nAssistant:[ red</s>]\n\nHuman: dog\n\nAssistant:[ blue</s>]"
    )


def test_only_the_last_answers_of_a_pair_count():
    chat = Chat(tiny_tokenizer(None), 100)
    before = "<s>\n\nHuman: cat\n\nAssistant: red</s>\n\nHuman: dog\n\nAssistant:"
    pair = chat.pair(talk("cat", "red", "dog", answers=("red cat", "red")))
    assert [shown(chat, side) for side in pair] == [f"{before}[ red cat</s>]", f"{before}[ red</s>]"]


def test_a_token_that_straddles_the_prompt_belongs_to_both_answers():
    chat = Chat(tiny_tokenizer(JOINED), 100)
    pair = chat.pair(talk("cat ", answers=("red", "7")))
    assert [shown(chat, side) for side in pair] == ["cat[ red</s>]", "cat[ 7</s>]"]


@pytest.mark.parametrize("answer", ["red", "red<end>", "red</s>", "red</s> <end><end>\n"])
def test_an_answer_has_one_end_token(answer):
    chat = Chat(tiny_tokenizer(), 100)
    assert shown(chat, chat.example(talk("cat", answers=(answer,)))).endswith("assistant\n[red<end>]")


def test_an_earlier_answer_has_one_end_token_too():
    chat = Chat(tiny_tokenizer(), 100)
    assert "[red<end>]\n<turn>user" in shown(chat, chat.example(talk("cat", "red<end></s>", "dog", answers=("blue",))))


def test_a_template_gets_the_same_date_every_day():
    chat = Chat(tiny_tokenizer("{{ strftime_now('%d %b %Y') }}:" + JOINED), 100)
    assert shown(chat, chat.example(talk("cat", answers=(" red",)))) == "01 Jan 2025:cat[ red</s>]"


def test_an_end_token_alone_is_no_answer():
    chat = Chat(tiny_tokenizer(), 100)
    assert chat.example(talk("cat", answers=("</s>",))) is None
    assert chat.pair(talk("cat", answers=("red", "<end>"))) is None


def test_a_template_that_drops_earlier_reasoning():
    template = (
        "{% for message in messages %}{{ message.role }}:"
        "{{ message.content if loop.last else message.content.split('|')[-1] }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% else %}</s>{% endif %}"
    )
    chat = Chat(tiny_tokenizer(template), 100)
    assert shown(chat, chat.example(talk("cat", "now|red", "dog", answers=("here|blue",)))) == (
        "user:cat<end>assistant:[red<end>]user:dog<end>assistant:[here|blue<end>]"
    )


@pytest.mark.parametrize(
    ("length", "chosen", "rejected"),
    [
        (11, "<s>cat dog bird runs sings[ red green blue red</s>]", "<s>cat dog bird runs sings[ now</s>]"),
        (10, "<s> dog bird runs sings[ red green blue red</s>]", "<s> dog bird runs sings[ now</s>]"),
        (6, "<s> runs sings[ red green blue]", "<s> runs sings[ now</s>]"),
    ],
)
def test_the_prompt_is_cut_from_the_left_and_then_answers_from_the_right(length, chosen, rejected):
    chat = Chat(tiny_tokenizer("<s>" + JOINED), length)
    pair = chat.pair(talk("cat dog bird runs sings", answers=(" red green blue red", " now")))
    assert [shown(chat, side) for side in pair] == [chosen, rejected]
    assert [side.cut for side in pair] == [length < 11] * 2


TOKENIZERS = [tiny_tokenizer(), tiny_tokenizer(None, start_token=False), tiny_tokenizer(JOINED)]
texts = st.lists(st.sampled_from([*WORDS, " ", "\n", "é", "assistant"]), min_size=1).map("".join)


@given(st.sampled_from(TOKENIZERS), st.integers(4, 60), texts, *[texts.filter(str.strip)] * 2)
def test_no_answer_is_cut_away_and_both_share_a_prompt(tokenizer, length, prompt, chosen, rejected):
    pair = Chat(tokenizer, length).pair(talk(prompt, answers=(chosen, rejected)))
    for side in pair:
        assert len(side.ids) <= length and side.counted[-1] and not side.counted[0]
    assert np.array_equal(*(side.ids[1:][~side.counted[1:]] for side in pair))


def test_a_prompt_for_generation_leaves_room():
    chat = Chat(tiny_tokenizer(), 12)
    ids = chat.prompt(talk("cat dog bird runs sings", answers=("red",)), room=4)
    assert chat.tokenizer.decode(ids) == "<s> runs sings<end>\n<turn>assistant\n"


def test_faults_of_the_template_and_the_tokenizer_are_named():
    picky = "{% if messages[0].content == 'cat' %}{{ raise_exception('No cats') }}{% endif %}" + JOINED
    with pytest.raises(InputError, match=r"a\.jsonl, line 3: the chat template fails: No cats"):
        Chat(tiny_tokenizer(), 100, picky).example(talk("cat", answers=("red",)))
    with pytest.raises(InputError, match="the chat template fails"):
        Chat(tiny_tokenizer(), 100, "{% for %}")
    with pytest.raises(InputError, match="leaves out the assistant's answers"):
        Chat(tiny_tokenizer(), 100, "chatml")
    endless = tiny_tokenizer(JOINED)
    endless.eos_token = None
    with pytest.raises(InputError, match="no end token"):
        Chat(endless, 100)
