import shutil

import pytest
from transformers import AutoModelForCausalLM, pipeline

from fedloom.tasks.llm.pretrained import Lora
from fedloom.tasks.llm.sft import Sft
from support.tiny_llama import save_tiny_llama

END_OF_TEXT, END_OF_TURN = 1, 3


def export(base, folder):
    task = Sft(base, folder, lora=Lora())
    folder.mkdir()
    task.save_pretrained(task.model(), folder, merge=False)
    return folder


@pytest.mark.parametrize("shard", ["1GB", "50KB"])
def test_an_adapter_stops_at_the_token_that_it_was_taught(tmp_path, shard):
    base = save_tiny_llama(tmp_path / "whole")
    shutil.copytree(base, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path / "base", max_shard_size=shard)
    model = pipeline("text-generation", str(export(tmp_path / "base", tmp_path / "out"))).model
    assert model.generation_config.eos_token_id == [END_OF_TURN, END_OF_TEXT]
    assert model.active_adapters() == ["default"]


def test_an_adapter_goes_alone_if_its_base_stops_there(tmp_path):
    folder = export(save_tiny_llama(tmp_path / "base", eos_token_id=[END_OF_TEXT, END_OF_TURN]), tmp_path / "out")
    assert [file.name for file in folder.glob("*.safetensors")] == ["adapter_model.safetensors"]
