"""Import this before MONAI 1.6, which cannot be imported without a decorator that torch 2.16 no longer has."""

import torch

if not hasattr(torch.jit, "interface"):
    torch.jit.interface = lambda cls: cls  # only TorchScript of MONAI's DiNTS network would need the real one
