"""Export of a user's own task, whose `model()` is a model of transformers or peft."""

import sys
from pathlib import Path
from typing import Any

from torch import nn

from fedloom.task import Task
from fedloom.tasks.llm.adapters import merged, save_adapter


def _is(model: nn.Module, library: str, kind: str) -> bool:
    """`isinstance`, without importing a library that the user's task does not use."""
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], kind))


def save_own(task: Task, model: Any, folder: Path, merge: bool) -> nn.Module:
    """Write what `from_pretrained` needs beside a `state_dict`, and give the model whose `state_dict` that is."""
    if _is(model, "peft", "PeftModel"):
        if merge:
            model = merged(model)
        else:
            save_adapter(model, folder)
    elif not _is(model, "transformers", "PreTrainedModel"):
        return model
    if _is(model, "transformers", "PreTrainedModel"):
        model.config.architectures = [type(model).__name__]
        model.config.dtype = model.dtype
        model.config.to_json_file(folder / "config.json")
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
    for name in ("tokenizer", "processor"):
        if save := getattr(getattr(task, name, None), "save_pretrained", None):
            save(folder)
    return model
