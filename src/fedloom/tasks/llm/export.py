"""A tuned model or its adapter, as `from_pretrained` loads it."""

import copy
import json
import logging
import shutil
from pathlib import Path
from typing import Any

from fedloom.errors import require
from fedloom.tasks.llm.adapters import save_adapter
from fedloom.tasks.llm.pretrained import Pretrained, noise_rates

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"

log = logging.getLogger(__name__)


def save_model(pretrained: Pretrained, model: Any, folder: Path, merge: bool, end_id: int) -> None:
    """`end_id` is the token that training has taught the model to end with."""
    settings = copy.deepcopy(model.generation_config)
    settings.eos_token_id = stop_ids(model, end_id)
    if pretrained.lora and not merge:
        save_adapter(model, folder)
        if end_id in _own_stop_ids(model):
            return
        # transformers takes an adapter's generation settings from the folder that holds its base.
        _copy_base(pretrained.source, folder)
        log.warning(
            "the base model does not stop at the tuned model's end token, so the export holds a copy of it that does. "
            "If you put the adapter on the base yourself, as peft does, generate with eos_token_id=%s.",
            settings.eos_token_id,
        )
    else:
        model = pretrained.whole(model)
        # If dropout was off, that was for this run only.
        model.config.get_text_config().update(noise_rates(pretrained.stored_config()))
        # transformers loads settings that it will not save, such as a temperature without sampling.
        model.generation_config = type(settings)()
        model.save_pretrained(folder)
        model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json")


def stop_ids(model: Any, end_id: int) -> list[int]:
    """The end token that training teaches, and those that the model had."""
    return list(dict.fromkeys([end_id, *_own_stop_ids(model)]))


def _own_stop_ids(model: Any) -> list[int]:
    own = model.generation_config.eos_token_id
    return [own] if isinstance(own, int) else own or []


def _copy_base(source: str, folder: Path) -> None:
    home = Path(require("transformers.utils", "llm").cached_file(source, "config.json")).parent
    if (home / _WEIGHTS).exists():
        names = {_WEIGHTS}
    else:
        names = {_INDEX, *json.loads((home / _INDEX).read_text())["weight_map"].values()}
    for name in ("config.json", *names):
        shutil.copyfile(home / name, folder / Path(name).name)
