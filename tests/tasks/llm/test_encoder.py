import random
import threading

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from fedloom.datasets.conversations import Conversation
from fedloom.tasks.llm import encoder, packing
from fedloom.tasks.llm.chat import Chat
from fedloom.tasks.llm.dpo import Dpo
from fedloom.tasks.llm.encoder import Encoder
from fedloom.tasks.llm.sft import Sft
from fedloom.tasks.llm.template import ChatTemplate
from fedloom.tasks.llm.text import Text
from support.tiny_llama import CHAT_TEMPLATE, WORDS, preferences, tiny_tokenizer, write_jsonl

TEXT = "red cat<end> sleeps here, é\n"


def test_it_gives_the_ids_of_encode_whatever_an_earlier_call_has_set():
    tokenizer = tiny_tokenizer()
    encode = Encoder(tokenizer)
    whole = tokenizer.encode(TEXT, add_special_tokens=False)
    for options in ({}, {"truncation": True, "max_length": 3}, {"split_special_tokens": True}):
        tokenizer(TEXT, **options)
        assert encode.is_direct() == (not options)
        assert encode(TEXT).tolist() == whole


def test_a_tokenizer_that_changes_the_text_in_python_is_asked_itself():
    class Shouting(PreTrainedTokenizerFast):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text.upper(), **options)

    plain = tiny_tokenizer()
    encode = Encoder(Shouting(tokenizer_object=plain.backend_tokenizer))
    assert encode("cat").tolist() == plain.encode("CAT", add_special_tokens=False)


@pytest.mark.parametrize("kind", [Sft, Dpo, Text])
def test_threads_give_the_tokens_that_one_does_and_end(llama, tmp_path, monkeypatch, kind):
    records = [record | {"text": f"{record['chosen']}\n" * (at % 9)} for at, record in enumerate(preferences(40))]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    monkeypatch.setattr(encoder, "_SHARE", 300)
    monkeypatch.setattr(packing, "_PIECE", 20)

    def tokens(cores):
        monkeypatch.setattr(encoder, "usable_cores", lambda: cores)
        task = kind(model=llama, data=path, max_length=32)
        data = task.clients()["a"]
        if kind is Text:
            return [data[at].tolist() for at in range(len(data))]
        return [(row.ids.tolist(), row.counted.tolist()) for rows in data.items for row in rows]

    assert tokens(3) == tokens(1)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tokens")]


def sentencepiece_like(**stripping):
    """Its first word gets a space before it, and its end token may swallow the spaces beside it."""
    core = Tokenizer(models.BPE(unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["?", "<s>", "<turn>"], show_progress=False)
    core.train_from_iterator([" ".join(WORDS), "user\nassistant\n<end"], trainer)
    core.add_special_tokens([AddedToken("<end>", normalized=False, **stripping)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", unk_token="?", chat_template=CHAT_TEMPLATE)


@pytest.mark.parametrize(
    "make",
    [
        tiny_tokenizer,
        lambda: tiny_tokenizer(None),
        sentencepiece_like,
        lambda: sentencepiece_like(lstrip=True, rstrip=True),
    ],
)
def test_answers_are_marked_as_if_each_message_and_each_prefix_were_tried_alone(make, monkeypatch):
    draws = random.Random(0)

    def text():
        return "".join(draws.choices([*WORDS, " ", " ", "\n", "<end>", "</s>", "<end", "\uffff"], k=draws.randrange(6)))

    def conversation():
        turns = [{"role": ("user", "assistant")[at % 2], "content": text()} for at in range(draws.choice([1, 3, 5]))]
        return Conversation(turns, (text(),), {}, "a.jsonl")

    def marked(chat):
        return [
            tokens and (tokens.ids.tolist(), np.flatnonzero(tokens.counted).tolist())
            for tokens in map(chat.example, conversations)
        ]

    conversations = [conversation() for _ in range(100)]
    chat = Chat(make(), 999)
    assert chat._divider
    quick = marked(chat)
    chat._divider = None
    monkeypatch.setattr(ChatTemplate, "_all_ends", lambda *_: None)
    assert quick == marked(chat)
