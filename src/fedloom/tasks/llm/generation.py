"""Greedy answers, and how close they come to the right ones."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from statistics import fmean
from typing import Any

import torch

from fedloom.errors import require
from fedloom.tasks.llm.chat import Chat


def generate_answers(
    model: Any,
    chat: Chat,
    prompts: list[list[int]],
    stops: list[int],
    max_new_tokens: int,
    batch_size: int,
    tick: Callable[[], object] = lambda: None,
) -> list[str]:
    """An answer for each prompt. With its prompt, it stays within the chat's length."""
    limits = [min(max_new_tokens, chat.max_length - len(prompt)) for prompt in prompts]
    answers = [""] * len(prompts)
    for rows in _batches(prompts, limits, batch_size):
        tick()
        width = max(len(prompts[row]) for row in rows)
        gaps = {row: width - len(prompts[row]) for row in rows}
        ids = torch.tensor([[chat.end_id] * gaps[row] + prompts[row] for row in rows], device=model.device)
        mask = torch.tensor([[0] * gaps[row] + [1] * len(prompts[row]) for row in rows], device=model.device)
        generated = model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=limits[rows[0]],
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=stops,
            pad_token_id=chat.end_id,
        )
        for row, tokens in zip(rows, generated[:, width:].tolist(), strict=True):
            said = list(takewhile(lambda token: token not in stops, tokens))
            answers[row] = chat.tokenizer.decode(said, skip_special_tokens=True)
    return answers


def rouge_l(answers: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The mean F-measure against each answer's best reference, with stemming, from 0 to 1."""
    scorer = require("rouge_score.rouge_scorer", "llm").RougeScorer(["rougeL"], use_stemmer=True)
    pairs = zip(answers, references, strict=True)
    return fmean(scorer.score_multi(right, answer)["rougeL"].fmeasure for answer, right in pairs)


def _batches(prompts: list[list[int]], limits: list[int], size: int) -> list[list[int]]:
    """Prompts of like length go together, if they have the same limit on their answers' length."""
    batches: list[list[int]] = []
    for row in sorted(range(len(prompts)), key=lambda row: len(prompts[row])):
        if not batches or len(batches[-1]) == size or limits[row] != limits[batches[-1][0]]:
            batches.append([])
        batches[-1].append(row)
    return batches
