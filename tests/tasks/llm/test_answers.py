"""`eval.generate`: Rouge-L and answers during a run, and in the report."""

import json
import re

import pytest
from safetensors.torch import load_file

import fedloom
from fedloom.errors import InputError
from fedloom.launch.evaluate import evaluate
from fedloom.report.page import write_report
from support.tiny_llama import instructions, write_jsonl

HOSTILE = "<script>alert(1)</script>\x1b[2J"


@pytest.fixture
def job(llama, tmp_path):
    tests = [{"instruction": HOSTILE, "response": "<b>red</b>"}, *instructions(5, seed=9)]
    data, test = write_jsonl(tmp_path / "a.jsonl", instructions(16)), write_jsonl(tmp_path / "test.jsonl", tests)
    return {
        "task": {"name": "sft", "model": str(llama), "data": str(data), "test": str(test), "max_new_tokens": 4},
        "rounds": 5,
        "client": {"optimizer": {"name": "adamw", "lr": 0.01}, "batch_size": 4},
        "eval": {"every": 1, "generate": {"every": 2, "show": 2}},
        "cluster": {"workers": 0, "device": "cpu"},
        "out": tmp_path / "run",
    }


def test_answers_come_at_the_interval_stay_text_and_change_no_bit(job, tmp_path, caplog):
    result = fedloom.run(job, {"stop.metric": "test.rouge_l"})
    lines = [line for line in result.history if "rouge_l" in line["test"]]
    assert [line["round"] for line in lines] == [0, 2, 4, 5]
    assert [line for line in result.history if "test_answers" in line] == lines
    assert lines[-1]["test"] == evaluate(job["out"], [])["test"]
    assert (
        result.summary["best"]["value"] == max(line["test"]["rouge_l"] for line in lines) > lines[0]["test"]["rouge_l"]
    )
    first, second = lines[-1]["test_answers"]
    assert (first["prompt"], first["reference"]) == (HOSTILE, "<b>red</b>")
    assert second["prompt"] == instructions(5, seed=9)[2]["instruction"]
    assert set(second["answer"].split()) <= {"red", "green", "blue"} and second["answer"]
    assert f"round 5: {second['prompt']!r} -> {second['answer']!r}" in caplog.text and "\x1b[2J" not in caplog.text

    write_report([job["out"]], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;alert(1)&lt;/script&gt;\\x1b[2J" in page and "<script" not in page and "<b>" not in page
    assert f"<th>Round 5</th><td>{second['answer']}</td>" in page and "test rouge_l" in page

    fedloom.run(job, {"eval.generate": None, "out": str(tmp_path / "plain")})
    one, other = (load_file(tmp_path / name / "model.safetensors") for name in ("run", "plain"))
    assert all(one[name].equal(other[name]) for name in one)


def test_examples_limits_the_prompts_and_show_zero_keeps_no_text(job):
    line = fedloom.run(job, {"rounds": 0, "eval.generate": {"examples": 2, "show": 9}}).history[0]
    assert len(line["test_answers"]) == 2
    line = fedloom.run(job, {"rounds": 1, "eval.generate": {"show": 0}}).history[1]
    assert "rouge_l" in line["test"] and "test_answers" not in line


def test_the_report_keeps_the_first_and_the_latest_answers_and_passes_over_damage(job, tmp_path):
    fedloom.run(job, {"rounds": 0, "eval.generate.show": 0})
    said = [{"round": at, "test_answers": [{"prompt": "p", "answer": "a", "reference": "r"}]} for at in range(1, 10)]
    broken = [{"round": 10, "test_answers": 3}, {"round": 11, "test_answers": [None, {"prompt": []}]}]
    with (job["out"] / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in said + broken)
    write_report([job["out"]], tmp_path / "report.html")
    assert re.findall(r"Round (\d+)</th><td>a<", (tmp_path / "report.html").read_text()) == ["1", "7", "8", "9"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval.where": "workers"}, "would carry a site's test data out"),
        ({"task.test": None}, "Set task.test"),
        ({"eval.every": 3}, "a multiple"),
        ({"eval.every": 0}, "above 0"),
        ({"client.local": ["*norm*"]}, "not whole"),
        ({"task": "digits"}, "is for the task sft"),
    ],
)
def test_what_cannot_generate_is_refused(job, keys, message):
    with pytest.raises(InputError, match=message):
        fedloom.run(job, keys)
