import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.datasets.conversations import Conversation
from fedloom.errors import InputError
from fedloom.tasks.llm.chat import Chat
from support.tiny_llama import WORDS, tiny_tokenizer

JOINED = "{% for message in messages %}{{ message.content }}{% endfor %}"


def talk(*turns, answers, system=None):
    roles = ["user", "assistant"] * len(turns)
    prompt = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    prompt = [{"role": "system", "content": system}] * bool(system) + prompt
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


#: As gpt-oss and OLMo 3 do.
TWO_ENDS = (
    "{% for message in messages %}<turn>{{ message.role }}:{{ message.content }}"
    "{{ '</s>' if loop.last and message.role == 'assistant' else '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
#: As Mistral v0.3 and Nemo do.
LATE_SYSTEM = (
    "<s>{% for message in messages[1:] if messages[0].role == 'system' %}{% if message.role == 'user' %}"
    "({{ messages[0].content + '|' if loop.last }}{{ message.content }}){% else %} {{ message.content }}</s>{% endif %}"
    "{% else %}{% for message in messages %}{{ message.content }}</s>{% endfor %}{% endfor %}"
)


def test_an_earlier_answer_may_end_with_another_token_than_the_last():
    chat = Chat(tiny_tokenizer(TWO_ENDS), 100)
    assert shown(chat, chat.example(talk("cat", "red<end>", "dog", answers=("blue",)))) == (
        "<turn>user:cat<end><turn>assistant:[red<end>]<turn>user:dog<end><turn>assistant:[blue</s>]"
    )
    assert (chat.end_id, chat.earlier_end_id) == (1, 3)


@pytest.mark.parametrize("system", ["bird", "cat", "dog runs"])
def test_system_text_that_is_written_only_while_the_user_speaks_last_is_kept(system):
    chat = Chat(tiny_tokenizer(LATE_SYSTEM), 100)
    conversation = talk("cat", "red", "dog", answers=("blue", "green"), system=system)
    assert shown(chat, chat.example(conversation)) == f"<s>(cat)[ red</s>]({system}|dog)[ blue</s>]"
    prompt = f"<s>(cat) red</s>({system}|dog)"
    assert [shown(chat, side) for side in chat.pair(conversation)] == [f"{prompt}[ blue</s>]", f"{prompt}[ green</s>]"]
    assert chat.tokenizer.decode(chat.prompt(conversation, 4)) == prompt
    assert shown(chat, chat.example(talk("dog", answers=("blue",), system=system))) == f"<s>({system}|dog)[ blue</s>]"


def test_a_rewritten_answer_ends_where_the_template_writes_no_end_token():
    template = (
        "{% for message in messages %}{{ message.role }}:{{ message.content.split('|')[-1] }}"
        "{{ ';' if not loop.last }}{% endfor %}{{ ';assistant:' if add_generation_prompt }}"
    )
    chat = Chat(tiny_tokenizer(template), 100)
    assert shown(chat, chat.example(talk("cat", "now|red", "dog", answers=("blue",)))) == (
        "user:cat;assistant:[red];user:dog;assistant:[blue</s>]"
    )


@pytest.mark.parametrize(
    ("template", "why"),
    [
        (JOINED.replace("messages", "messages if message.role != 'system'"), "leaves out a system message"),
        (JOINED.replace("messages", "messages[-2:]"), "leaves out a system message"),
        (JOINED + "{{ messages[0].content if not add_generation_prompt }}<end>", "mixes the answers"),
        (JOINED.replace("messages", "messages | reverse"), "mixes the answers"),
    ],
)
def test_a_template_that_cannot_be_masked_is_refused(template, why):
    chat = Chat(tiny_tokenizer(template), 100)
    for encode in (chat.example, chat.pair):
        with pytest.raises(InputError, match=rf"line 3: the chat template {why}.*task\.chat_template"):
            encode(talk("cat", "red", "dog", answers=("blue", "green"), system="bird"))


SPECIAL = re.compile(r"<[|｜][^<>\s]+?>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:assistant|user|system)>|\[/?[A-Z_]{4,}\]")
#: These take pictures, and want a message as a list of parts.
FOR_PICTURES = {"idefics2", "idefics3", "llava_next", "smolvlm"}
#: These raise an error of their own at a system message.
NO_SYSTEM = {"gemma", "mistral_v3"}


def test_every_template_of_trl():
    trl = find_spec("trl") or pytest.skip("needs trl")
    files = sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))
    assert files
    for file in files:
        name, tokenizer = file.stem.removesuffix("_training"), tiny_tokenizer(file.read_text())
        tokenizer.add_tokens(sorted(set(SPECIAL.findall(file.read_text()))), special_tokens=True)
        if name in FOR_PICTURES:
            with pytest.raises(InputError, match=r"task\.chat_template"):
                Chat(tokenizer, 9999)
            continue
        chat, system = Chat(tokenizer, 9999), "Q0"
        if name in NO_SYSTEM:
            with pytest.raises(InputError, match=r"Change the messages, or task\.chat_template"):
                chat.example(talk("Q1", answers=("A1",), system=system))
            system = None
        thought = "<think>\nhmm\n</think>\n\n"
        conversation = talk("Q1", "A1", "Q2", f"{thought}A2", "Q3", answers=("A3", "A4"), system=system)
        rows = chat.example(conversation), *chat.pair(conversation)
        for tokens, answers in zip(rows, (["A1", "A2", "A3"], ["A3"], ["A4"]), strict=True):
            edges = np.flatnonzero(np.diff(tokens.counted)) + 1
            parts = [tokenizer.decode(part) for part in np.split(tokens.ids, edges)]
            assert [re.findall(r"[QA]\d", part) for part in parts[1::2]] == [[one] for one in answers], file.name
            assert set(re.findall(r"Q\d", "".join(parts[::2]))) == {system or "Q1", "Q1", "Q2", "Q3"}, file.name
            assert tokens.counted[-1] and tokens.ids[-1] == chat.end_id, file.name
            # GLM's templates write no end token.
            assert "glm" in name or all(tokens.ids[edges[1::2] - 1] == chat.earlier_end_id), file.name


def test_an_answer_of_weight_0_does_not_count():
    chat, conversation = Chat(tiny_tokenizer(None), 100), talk("cat", "red", "dog", answers=("blue",))
    conversation.prompt[1]["weight"] = 0
    assert shown(chat, chat.example(conversation)) == (
        "<s>\n\nHuman: cat\n\nAssistant: red</s>\n\nHuman: dog\n\nAssistant:[ blue</s>]"
    )


def calling(ends_with_call=False):
    """What the model must not learn is called Q, and what it must learn is called A."""
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "fetch", "arguments": {"city": "A1"}}}
    schema = {"type": "object", "properties": {"city": {"type": "string", "description": "a city"}}}
    tools = [{"type": "function", "function": {"name": "fetch", "description": "Q0", "parameters": schema}}]
    prompt = [{"role": "user", "content": "Q1"}]
    if ends_with_call:
        return Conversation(prompt, ("",), {}, "a.jsonl, line 3", None, tools, [[call]])
    prompt.append({"role": "assistant", "content": "", "tool_calls": [call]})
    prompt.append({"role": "tool", "content": "Q2", "name": "fetch", "tool_call_id": "abcdefghi"})
    return Conversation(prompt, ("A2",), {}, "a.jsonl, line 3", None, tools)


def test_a_call_counts_and_its_result_does_not():
    chat = Chat(tiny_tokenizer(None), 999)
    call = '\n\nHuman: Q1\n\nAssistant:[ <tool_call>{"name": "fetch", "arguments": {"city": "A1"}}</tool_call></s>]'
    assert shown(chat, chat.example(calling())).endswith(f"{call}\n\nTool: Q2\n\nAssistant:[ A2</s>]")
    assert shown(chat, chat.example(calling(ends_with_call=True))).endswith(call)
    assert '"description": "Q0"' in chat.tokenizer.decode(chat.prompt(calling(), 4))
    with pytest.raises(InputError, match="line 3: the chat template leaves out a tool call"):
        Chat(tiny_tokenizer(), 999).example(calling())


#: Some templates of these families write no call in the form that transformers gives it.
MAY_REFUSE = ("mistral_v2", "deepseekv3", "deepseek_r1")


def test_tool_calls_in_every_template_of_trl():
    trl = find_spec("trl") or pytest.skip("needs trl")
    files = [
        file for file in Path(trl.origin).parent.glob("chat_templates/*.jinja") if "tool_calls" in file.read_text()
    ]
    assert files
    for file in sorted(files):
        tokenizer = tiny_tokenizer(file.read_text())
        tokenizer.add_tokens(sorted(set(SPECIAL.findall(file.read_text()))), special_tokens=True)
        chat = Chat(tokenizer, 99999)
        for conversation, answers in [(calling(), ["A1", "A2"]), (calling(ends_with_call=True), ["A1"])]:
            try:
                tokens = chat.example(conversation)
            except InputError as error:
                assert file.name.startswith(MAY_REFUSE) and "task.chat_template" in str(error), file.name
                continue
            parts = [
                tokenizer.decode(part) for part in np.split(tokens.ids, np.flatnonzero(np.diff(tokens.counted)) + 1)
            ]
            assert [re.findall(r"[QA]\d", part) for part in parts[1::2]] == [[one] for one in answers], file.name
            assert "fetch" in parts[1] and ("Q0" in parts[0] or chat.remark(conversation)), file.name
