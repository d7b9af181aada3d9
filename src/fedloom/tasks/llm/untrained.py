"""A causal language model with random weights, from a config alone."""

import copy
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedloom.errors import InputError, require, suggest
from fedloom.tasks.llm.pretrained import Pretrained, first_line

_END = "<|endoftext|>"
#: A folder with none of these holds no weights, in any format.
_CONFIG_ENDINGS = (".json", ".txt", ".md", ".model", ".jinja", ".tiktoken")
_BALANCING_KEYS = ("router_aux_loss_coef", "aux_loss_coef")
#: Keys for heads and losses that next-token training does not have.
_IDLE_KEY = re.compile(r"z_loss|mtp_loss|ngram_loss|num_mtp_layers|num_nextn|^summary_|^classifier_|pretraining_tp")


def is_config_alone(source: Path) -> bool:
    """Whether a folder describes a model, and has nothing that could be its weights or an index of them."""
    if not (source / "config.json").is_file():
        return False
    names = [path.name for path in source.iterdir() if not path.name.startswith(".")]
    return all(name.endswith(_CONFIG_ENDINGS) and not name.endswith(".index.json") for name in names)


@dataclass(frozen=True)
class Untrained(Pretrained):
    #: The config's keys. Without them, the config is the one in `source`.
    settings: dict[str, Any] | None = None

    def stored_config(self) -> Any:
        return super().stored_config() if self.settings is None else copy.deepcopy(self._written_config)

    def tokenizer(self) -> Any:
        has_own = self.settings is None and any(
            path.name.startswith(("tokenizer", "vocab")) for path in Path(self.source).iterdir()
        )
        return super().tokenizer() if self.tokenizer_source or has_own else byte_tokenizer()

    def model(self) -> nn.Module:
        transformers = require("transformers", "llm")
        config = self.config()
        try:
            base = transformers.AutoModelForCausalLM.from_config(
                config, dtype=getattr(torch, self.dtype), attn_implementation=self.attention, trust_remote_code=False
            )
        except (ValueError, RuntimeError, LookupError, ArithmeticError, TypeError) as error:
            where = "task.config" if self.settings else f"task.model: the config in {self.source}"
            raise InputError(f"{where} gives no model. Correct its keys. The cause: {first_line(error)}") from error
        if not any(hasattr(base, key) for key in _BALANCING_KEYS):
            for key in ("output_router_logits", *_BALANCING_KEYS):
                if (self.settings or {}).get(key):
                    raise InputError(f"task.config.{key}: transformers has no balancing loss for this type. Remove it.")
        return self._prepared(base, seed=0)

    @cached_property
    def _written_config(self) -> Any:
        transformers = require("transformers", "llm")
        settings = dict(self.settings or {})
        kinds = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        kind = settings.pop("model_type", None)
        if not isinstance(kind, str) or kind not in kinds:
            hint = suggest(kind, kinds) if kind else ""
            hint = hint if hint.startswith("Did") else "Use one such as gpt2 or llama."
            raise InputError(f"task.config.model_type must name a causal language model of transformers. {hint}")
        usual = transformers.AutoConfig.for_model(kind)
        # transformers keeps a key that it does not know, and some that it does know name code to fetch.
        known = (usual.to_dict().keys() | usual.attribute_map.keys()) - transformers.PreTrainedConfig().to_dict().keys()
        known |= {"tie_word_embeddings"}
        for key, value in settings.items():
            if key not in known:
                raise InputError(f"unknown key 'task.config.{key}' for {kind}. {suggest(key, known)}")
            if isinstance(value, dict) and key != "rope_parameters":
                raise InputError(f"task.config.{key} is nested. Save such a config in a folder, and set task.model.")
            if _IDLE_KEY.search(key) and value and value != getattr(usual, key):
                raise InputError(f"task.config.{key} has no effect on next-token training here. Remove it.")
        for key in _BALANCING_KEYS:
            if settings.get(key) and not settings.setdefault("output_router_logits", True):
                raise InputError(f"task.config.{key} has no effect with output_router_logits: false. Remove one.")
        tokenizer = self.tokenizer()
        tokens = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
        try:
            config = transformers.AutoConfig.for_model(kind, **{"vocab_size": len(tokenizer)} | tokens | settings)
        except Exception as error:  # huggingface_hub checks the values, with types of its own
            raise InputError(f"task.config is not valid for {kind}: {' '.join(str(error).split())}") from error
        if self._is_encoder(config):
            raise InputError(f"task.config.model_type: {kind} is an encoder. Use one such as gpt2 or llama.")
        return config


def byte_tokenizer() -> Any:
    """A token for each byte of UTF-8, and one that parts documents."""
    tokenizers = require("tokenizers", "llm")
    transformers = require("transformers", "llm")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=_END, eos_token=_END)
