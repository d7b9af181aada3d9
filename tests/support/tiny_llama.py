"""A random Llama of 30,000 weights with its own tokenizer, and data for it. Nothing is downloaded."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "here", "there", "now"]

#: Turns end with a token that is not the tokenizer's end token, and a line break follows it.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<turn>' + message.role + '\\n' + message.content + '<end>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
)


def tiny_tokenizer(chat_template=CHAT_TEMPLATE, start_token=True):
    """Byte-level BPE in which each of WORDS is one token, with or without a space before it. No pad token."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<turn>", "<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = [*WORDS, "user", "assistant", "Human", "Assistant"]
    core.train_from_iterator([*words, *(f" {word}" for word in WORDS)], trainer)
    if start_token:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>" if start_token else None,
        eos_token="</s>",
        chat_template=chat_template,
    )


def save_tiny_llama(folder, chat_template=CHAT_TEMPLATE, **config):
    """Write the model and its tokenizer, and return the folder. Its heads divide among two ranks."""
    tokenizer = tiny_tokenizer(chat_template)
    settings = {
        "vocab_size": len(tokenizer) + len(tokenizer) % 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        LlamaForCausalLM(LlamaConfig(**settings | config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def instructions(count, seed=0):
    """Dolly records of unequal lengths. Every answer is made of colours."""
    draw = random.Random(seed)
    return [
        {"instruction": _some(draw, WORDS), "response": _some(draw, WORDS[:3]), "category": "abc"[row % 3]}
        for row in range(count)
    ]


def preferences(count, seed=0):
    """Pairs of unequal lengths that prefer colours to animals."""
    draw = random.Random(seed)
    return [
        {"prompt": _some(draw, WORDS), "chosen": _some(draw, WORDS[:3]), "rejected": _some(draw, WORDS[3:6])}
        for _ in range(count)
    ]


def _some(draw, words):
    return " ".join(draw.choices(words, k=draw.randint(1, 6)))
