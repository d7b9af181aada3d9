"""Keeps libraries from running code off the Hugging Face Hub, which no site has approved and no offline node has."""

import gc
import logging
import os
import sys

_SWITCH = "USE_HUB_KERNELS"
_ON = ("true", "1", "y", "yes", "on")
#: bitsandbytes, and some models and quantizers of transformers, fetch these whatever the switch says.
_UNSWITCHED = (
    "kernels-community/quantization-bitsandbytes",
    "kernels-community/bitsandbytes-mps",
    "kernels-community/rwkv",
    "kernels-community/yoso",
    "kernels-community/mra",
    "kernels-community/cv-utils",
    "kernels-community/gpt-oss-triton-kernels",
    "kernels-community/fp8-fbgemm",
    "kernels-community/quantization-eetq",
    "kernels-community/mlx-quantization-metal-kernels",
    "ggml-org/ggml-quantization",
)
#: A path that holds no kernel, and that explains itself in the library's error.
_NOWHERE = f"{os.devnull}/fedloom-fetches-no-kernels-unless-{_SWITCH}-is-1"


def forbid_hub_kernels() -> None:
    """Does nothing if the user has set USE_HUB_KERNELS to true. The libraries read the variables at each use."""
    if os.environ.get(_SWITCH, "").lower() in _ON:
        return
    if _SWITCH not in os.environ:
        _reset_loaded_models()
        os.environ[_SWITCH] = "0"
    own = os.environ.get("LOCAL_KERNELS", "")
    entries = [f"{name}={_NOWHERE}" for name in _UNSWITCHED if f"{name}=" not in own]
    os.environ["LOCAL_KERNELS"] = ":".join(filter(None, [own, *entries]))
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It warns that it lacks its kernel.


def _reset_loaded_models() -> None:
    """A model that was loaded before fedloom would ask for kernels again at each `train()` and `eval()`."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if kind is None:
        return
    for model in gc.get_objects():
        if issubclass(type(model), kind) and getattr(model, "use_kernels", False):
            model.use_kernels = False
