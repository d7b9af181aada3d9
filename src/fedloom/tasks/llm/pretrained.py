"""A Hugging Face causal language model and its tokenizer, with or without LoRA."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import nn

from fedloom.errors import InputError, require
from fedloom.system.start import no_collection
from fedloom.tasks.llm import nf4
from fedloom.tasks.llm.adapters import Lora, adapted, merged
from fedloom.tasks.llm.routers import balancing_weight
from fedloom.tasks.llm.upcast import lacks_kernels, upcast_products

Dtype = Literal["float32", "bfloat16", "float16"]
Attention = Literal["sdpa", "eager"]
Quantize = Literal["nf4"]

_DEFAULT_LENGTH = 1024
_NOISE = re.compile("dropout|pdrop|layerdrop|jitter")


@dataclass(frozen=True)
class Pretrained:
    source: str
    lora: Lora | None
    dtype: Dtype
    attention: Attention | None
    gradient_checkpointing: bool
    dropout: bool
    #: Where the tokenizer is, if not with the model.
    tokenizer_source: str | None = None
    quantize: Quantize | None = None

    def __post_init__(self) -> None:
        if self.quantize and not self.lora:
            raise InputError("task.quantize freezes the weights, so it needs an adapter to train. Add task.lora: {}.")

    def stored_config(self) -> Any:
        return copy.deepcopy(self._loaded_config)

    @cached_property
    def _loaded_config(self) -> Any:
        """Each load asks the hub again, and the first imports much of transformers."""
        with no_collection(), _loading("model", self.source) as transformers:
            config = transformers.AutoConfig.from_pretrained(self.source, trust_remote_code=False)
        if self._is_encoder(config):
            raise InputError(f"task.model: {self.source} is an encoder. Name a causal language model.")
        return config

    def config(self) -> Any:
        config = self.stored_config()
        if config._attn_implementation not in get_args(Attention):
            config._attn_implementation = None  # A config.json can name a kernel on the Hub.
        if not self.dropout:
            # Attention reads its rate from the config, and eval() would also turn checkpointing off.
            config.get_text_config().update(dict.fromkeys(noise_rates(config), 0.0))
        return config

    @cached_property
    def balancing_weight(self) -> float:
        return balancing_weight(self.stored_config())

    def length(self, wanted: int | None) -> int:
        """The most tokens in a sequence, given `task.max_length`."""
        positions = getattr(self.stored_config().get_text_config(), "max_position_embeddings", None)
        length = wanted or min(_DEFAULT_LENGTH, positions or _DEFAULT_LENGTH)
        if positions and length > positions:
            raise InputError(f"task.max_length is {length}, but the model has {positions} positions. Lower it.")
        return length

    def tokenizer(self) -> Any:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads do not survive a fork.
        key = "tokenizer" if self.tokenizer_source else "model"
        source = self.tokenizer_source or self.source
        with _loading(key, source) as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"task.{key}: {source} has no tokenizer. Save one there, with save_pretrained.")
        return tokenizer

    def model(self) -> nn.Module:
        seed = _next_seed()
        config = self.config()
        options = nf4.loading_options(config, getattr(torch, self.dtype)) if self.quantize else {}
        with _loading("model", self.source) as transformers:
            base, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.source,
                config=config,
                dtype=getattr(torch, self.dtype),
                attn_implementation=self.attention,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
        if report["missing_keys"]:
            raise InputError(
                f"task.model: {self.source} has no weights for {min(report['missing_keys'])}. "
                "Name a whole causal language model."
            )
        if self.quantize and self.lora:
            nf4.prepare(base, self.lora.modules_to_save or [])
        return self._prepared(base, seed)

    def outline(self) -> nn.Module:
        """`model()` with the frozen weights on the meta device. Only the config is fetched."""
        if self.lora and not (self.quantize or self.lora.starts_from_weights):
            with (
                no_collection(),
                torch.random.fork_rng(devices=[]),
                _loading("model", self.source) as transformers,
                require("accelerate", "llm").init_empty_weights(include_buffers=False),
            ):
                base = transformers.AutoModelForCausalLM.from_config(
                    self.config(), dtype=getattr(torch, self.dtype), trust_remote_code=False
                )
            base.tie_weights()
            # Stored buffers, such as a router's bias, can only come from the weights' files.
            if not base.state_dict().keys() & dict(base.named_buffers()).keys():
                return self._prepared(base, _next_seed())
        return self.model()

    def whole(self, model: Any) -> Any:
        """What `model()` gave, with its adapters added to its weights."""
        if self.quantize:  # peft would round the sum to 4 bits again, and lose most of what was learnt
            model = nf4.unpacked(model, into=replace(self, quantize=None).model())
        return merged(model) if self.lora else model

    def _prepared(self, model: Any, seed: int) -> nn.Module:
        if self.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(f"{self.source} cannot checkpoint. Remove task.gradient_checkpointing.")
            model.activation_checkpointing_enable()
        if lacks_kernels(getattr(torch, self.dtype)):
            upcast_products(model)
        if self.lora:
            model = adapted(model, self.lora, seed)
        if not self.dropout:
            for module in model.modules():
                if isinstance(module, nn.Dropout):
                    module.p = 0.0
        return model

    @staticmethod
    def _is_encoder(config: Any) -> bool:
        """BERT and its kind load as causal models, and then see the very tokens that they predict."""
        masked = require("transformers", "llm").MODEL_FOR_MASKED_LM_MAPPING
        return type(config) in masked and not getattr(config, "is_decoder", False)


@contextmanager
def _loading(key: str, source: str) -> Iterator[Any]:
    transformers = require("transformers", "llm")
    transformers.logging.disable_progress_bar()
    if Path(source).is_file():
        raise InputError(f"task.{key}: {source} is a file. Name the folder that holds config.json.")
    if key == "model" and (Path(source) / "adapter_config.json").exists():
        raise InputError(
            f"task.model: {source} is an adapter. Name its base model and set init to the run, "
            "or export the run with --merge."
        )
    try:
        yield transformers
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The hub, safetensors and tokenizers each raise types of their own.
        needs = "config.json, a tokenizer and .safetensors weights" if key == "model" else "a tokenizer's files"
        fix = (
            f"It needs {needs}, as save_pretrained writes them."
            if Path(source).is_dir()
            else "There is no such folder. For a hub model, check the name, the network and HF_TOKEN."
        )
        raise InputError(f"task.{key}: {source} cannot be loaded. {fix} The cause: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def noise_rates(config: Any) -> dict[str, float]:
    """The settings that make a model random in training."""
    settings = config.get_text_config().to_dict()
    return {name: rate for name, rate in settings.items() if _NOISE.search(name) and isinstance(rate, float)}


def _next_seed() -> int:
    return int(torch.randint(2**31, ()))
