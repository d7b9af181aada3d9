"""`cluster.parallel: tensor`: every rank takes the whole batch, and computes a slice of each large layer.

It suits batches with fewer examples than there are ranks, on GPUs with a fast link. The number of ranks must divide
both the model's attention heads and its key heads.
"""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from fedloom.errors import InputError
from fedloom.worker.trainers.sharded.ranks import Ranks
from fedloom.worker.trainers.sharded.rehearsal import UncuttableError, rehearse

#: Transformers' names for how a layer is cut: the weight's dimension, and whether its cut side is whole outside it.
_CUTS = {
    "colwise": (0, False),
    "colwise_gather_output": (0, True),
    "colwise_rep": (0, True),
    "rowwise": (1, False),
    "rowwise_split_input": (1, True),
    "rowwise_rep": (1, True),
}
#: A layer that is whole, but sees only this rank's heads.
_ON_HEADS = "replicated_with_grad_allreduce"


def _refusal(why: str) -> InputError:
    return InputError(f"cluster.parallel: tensor does not fit this model, since {why}. Use fsdp.")


def _model_with_tp_plan(model: nn.Module) -> Any:
    """The Hugging Face model that `model` is or holds, if it has a plan."""
    for module in model.modules():
        if "config" in vars(module) and getattr(module.config, "base_model_tp_plan", None):
            return module
    return None


def _with_adapters(layer: Any, dim: int) -> list[nn.Module]:
    """A layer, and the one of LoRA's two matrices that has the dimension which is cut."""
    if not hasattr(layer, "base_layer"):
        return [layer]
    return [layer.base_layer, *(layer.lora_A if dim else layer.lora_B).values()]


class TensorParallel:
    splits_batches = False

    def __init__(self, models: Sequence[nn.Module], ranks: Ranks) -> None:
        self._ranks = ranks
        self.dims: dict[int, int | None] = {}
        self.pooled: dict[int, float] = {}
        self._styles: dict[nn.Module, ParallelStyle] = {}
        if _model_with_tp_plan(models[0]) is None:
            raise _refusal("it is no Hugging Face model with a base_model_tp_plan in its config")
        for model in map(_model_with_tp_plan, models):
            if model is not None:
                self._check_heads(model.config)
                layers = self._plan_layers(model)
                if not self._styles:
                    raise _refusal("its plan names none of its layers")
                self._plan_between(model.base_model, layers)
                self._plan_vocabulary(model)

    def _check_heads(self, config: Any) -> None:
        heads = [getattr(config, key, None) or 0 for key in ("num_attention_heads", "num_key_value_heads")]
        if any(count % self._ranks.count for count in heads):
            raise _refusal(f"its {heads[0]} heads ({heads[1]} for keys) do not divide among {self._ranks.count} ranks")

    def _plan_layers(self, model: Any) -> dict[str, str]:
        """Cut the layers that the plan names, and give their styles by name."""
        layers = {}
        for name, layer in model.base_model.named_modules():
            for pattern, style in model.config.base_model_tp_plan.items():
                if not fnmatchcase(name, pattern) or style.startswith("embedding"):
                    continue
                layers[name] = style
                if style in _CUTS:
                    self._cut(name, layer, *_CUTS[style])
                elif style != _ON_HEADS:
                    raise _refusal(f"its plan cuts {name} in a way that fedloom does not know ({style})")
        return layers

    def _plan_between(self, model: Any, layers: dict[str, str]) -> None:
        """Find the whole parameters whose gradients must be added up over the ranks.

        One that lies between a column cut and a row cut gets only a part of its gradient on each rank. Transformers'
        plans leave many of these out, so a rehearsal finds them.
        """

        def cut_along(dim: int) -> list[nn.Module]:
            names = [name for name, style in layers.items() if _CUTS.get(style) == (dim, False)]
            return [linear for name in names for linear in _with_adapters(model.get_submodule(name), dim)]

        columns = cut_along(0)
        rows = cut_along(1)
        try:
            between, outside = rehearse(model, columns, rows, self._ranks.count)
        except UncuttableError as error:
            raise _refusal(str(error)) from None
        blocks = tuple({name.rpartition(".")[0] + "." for name, style in layers.items() if style == "rowwise"})
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            if name in between and (name in outside or id(parameter) in self.dims):
                raise _refusal(f"{name} reaches a rank's slice by a way that the plan does not cut")
            style = next((style for layer, style in layers.items() if name.startswith(f"{layer}.")), None)
            if name in between or (style == _ON_HEADS and name not in outside):
                self.pooled[id(parameter)] = 1.0
            elif name not in outside and not style and name.startswith(blocks):
                raise _refusal(f"neither its plan nor a pass over some tokens shows how {name} is used")

    def _cut(self, name: str, layer: nn.Module, dim: int, whole_outside: bool) -> None:
        for linear in _with_adapters(layer, dim):
            if not isinstance(linear, nn.Linear):
                raise _refusal(f"{name} is no Linear layer")
            may_be_uneven = dim == 0 and whole_outside
            if linear.weight.shape[dim] % self._ranks.count and not may_be_uneven:
                raise _refusal(
                    f"{name}'s {linear.weight.shape[dim]} units do not divide among {self._ranks.count} ranks"
                )
            outside = Replicate() if whole_outside else None
            style = RowwiseParallel(input_layouts=outside) if dim else ColwiseParallel(output_layouts=outside)
            self._styles[linear] = style
            self.dims[id(linear.weight)] = dim
            if linear.bias is not None:
                self.dims[id(linear.bias)] = None if dim else 0

    def _plan_vocabulary(self, model: Any) -> None:
        """Embedding and head are cut alike, since they may be tied. Only plain layers are cut."""
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        if type(embedding) is nn.Embedding and type(head) is nn.Linear:
            self._cut("the head", head, 0, whole_outside=True)
            self._styles[embedding] = RowwiseParallel(input_layouts=Replicate())
            self.dims[id(embedding.weight)] = 0

    def apply(self) -> None:
        for layer, style in self._styles.items():
            parallelize_module(layer, self._ranks.mesh, style, src_data_rank=None)

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        return forward()
