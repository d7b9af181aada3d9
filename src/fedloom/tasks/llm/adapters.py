"""LoRA and its variants, through peft."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt
from torch import nn

from fedloom.errors import InputError, require
from fedloom.model.tensors import map_tensors
from fedloom.system.start import no_collection

log = logging.getLogger(__name__)


class Lora(BaseModel):
    """Low-rank adapters (Hu et al. 2021). All other weights are frozen."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    r: PositiveInt = 8
    alpha: float = Field(16, gt=0)
    dropout: float = Field(0, ge=0, lt=1)
    #: Ends of layers' names. By default, every linear layer but the head.
    targets: list[str] | None = Field(None, min_length=1)
    #: DoRA (Liu et al. 2024): also trains the length of each row of an adapted weight.
    use_dora: bool = False
    #: Scales by alpha / sqrt(r) in place of alpha / r (Kalajdzievski 2023).
    use_rslora: bool = False
    #: FFA-LoRA (Sun et al. 2024): only B trains and travels, so the mean of the adapters is exact.
    freeze_a: bool = False
    #: Ends of the names of layers that train whole.
    modules_to_save: list[str] | None = Field(None, min_length=1)

    @property
    def starts_from_weights(self) -> bool:
        """Whether the adapter's first values depend on the base model's."""
        return self.use_dora or bool(self.modules_to_save)


@no_collection()  # The first call imports peft, and each library of quantizers that is installed.
def adapted(base: Any, lora: Lora, seed: int) -> nn.Module:
    """The model with adapters, whose first values depend on `seed` alone."""
    peft = require("peft", "llm")
    layers = {
        name: type(module).__name__
        for name, module in base.named_modules()
        if getattr(module, "weight", None) is not None and module.weight.ndim == 2
    }
    for target in lora.targets or []:  # peft passes over a misspelt name if another one matches.
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise InputError(f"task.lora.targets: the model has no layer '{target}'. Choose from: {known}.")
    _check_whole_layers(base, lora)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
        fan_in_fan_out="Conv1D" in layers.values(),
        use_dora=lora.use_dora,
        use_rslora=lora.use_rslora,
        modules_to_save=lora.modules_to_save,
    )
    try:
        model = peft.get_peft_model(base, config)
    except (ValueError, TypeError) as error:
        raise InputError(f"task.lora does not fit this model. Check the layers that it names. {error}") from error

    # An outline and a loaded model have drawn different random numbers by now, so both start over.
    with torch.random.fork_rng(devices=[]):
        # No model file holds a frozen A. So it is the same for every seed, or `init` would put B on another A.
        torch.default_generator.manual_seed(0 if lora.freeze_a else seed)
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                # DoRA's lengths stay. They are the base's own, since an adapter starts at zero.
                for name in set(module.adapter_layer_names) - {"lora_magnitude_vector"}:
                    getattr(module, name).to_empty(device="cpu")
                module.reset_lora_parameters("default", True)
                if lora.freeze_a:
                    _freeze_a(module)
    for module in model.modules():
        if isinstance(module, peft.utils.ModulesToSaveWrapper):
            _train_in_fp32(module.modules_to_save["default"])
    return model


def _freeze_a(layer: Any) -> None:
    if layer.lora_embedding_A:
        raise InputError("task.lora.freeze_a: an embedding's A starts at zero, so it must train. Remove that target.")
    layer.lora_A.requires_grad_(False)


def _check_whole_layers(base: nn.Module, lora: Lora) -> None:
    """peft passes over a name that matches nothing, and drops the adapter of a layer that also trains whole."""
    names = [name for name, module in base.named_modules() if name and any(True for _ in module.parameters())]
    for ending in lora.modules_to_save or []:
        if not any(f".{name}".endswith(f".{ending}") for name in names):
            endings = {name.rpartition(".")[2] for name in names}
            known = ", ".join(sorted(one for one in endings if not one.isdigit()))
            raise InputError(f"task.lora.modules_to_save: the model has no layer '{ending}'. Choose from: {known}.")
        if ending in (lora.targets or []):
            raise InputError(f"task.lora: '{ending}' is in both targets and modules_to_save. Remove it from one.")


def _train_in_fp32(layer: Any) -> None:
    """Small updates are lost in 16-bit weights."""
    dtype = next(layer.parameters()).dtype
    if dtype != torch.float32:
        layer.fp32_inside = _Fp32Inside(layer, dtype)


class _Fp32Inside:
    """Has a layer keep its weights and compute in fp32, between neighbours of another dtype."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        layer.float()
        self._hooks = (
            layer.register_forward_pre_hook(self._enter, with_kwargs=True),
            layer.register_forward_hook(self._leave),
        )

    def undo(self, layer: nn.Module) -> None:
        layer.to(self._dtype)
        for hook in self._hooks:
            hook.remove()

    def _enter(self, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        return _cast((args, kwargs), torch.float32)

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> Any:
        return _cast(output, self._dtype)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def save_adapter(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    if any(getattr(config, "use_dora", False) for config in model.peft_config.values()):
        log.warning(
            "load this adapter with peft, as with AutoPeftModelForCausalLM, or export it with --merge. "
            "transformers' own from_pretrained may leave out DoRA's lengths."
        )


def merged(model: Any) -> Any:
    """The base model, with the adapters added to its weights."""
    base = model.get_base_model()
    uses = Counter(id(weight) for module in base.modules() for weight in module.parameters(recurse=False))
    layers = [module.base_layer for module in base.modules() if hasattr(module, "base_layer")]
    if any(uses[id(weight)] > 1 for layer in layers for weight in layer.parameters(recurse=False)):
        # An adapter changes one use of a tied weight, such as the head, and must not reach the other.
        for module in base.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if uses[id(weight)] > 1:
                    setattr(module, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
    whole = model.merge_and_unload()
    for module in whole.modules():
        if cast := getattr(module, "fp32_inside", None):
            cast.undo(module)
    head = whole.get_output_embeddings()
    if head is not None and head.weight is not whole.get_input_embeddings().weight:
        whole.config.tie_word_embeddings = whole.config.get_text_config().tie_word_embeddings = False
    return whole
