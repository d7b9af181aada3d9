"""`fedloom export`: a finished run's model, written for use elsewhere."""

import tempfile
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from fedloom.building import MODEL_FILE
from fedloom.errors import InputError
from fedloom.launch.saved import SavedRun


@runtime_checkable
class SavesPretrained(Protocol):
    """A task whose models have a format of their own."""

    def save_pretrained(self, model: nn.Module, folder: Path, merge: bool) -> None: ...


def export(run: Path, folder: Path, merge: bool) -> None:
    """Write the model in the task's own format, or else its whole `state_dict`, frozen base included."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Name a new or an empty folder.")
    saved = SavedRun(run, runs_model=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Files appear once all are written, so a full disk leaves no half model to be loaded.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
            _write(saved, Path(staging), merge)
            for file in Path(staging).iterdir():
                file.rename(folder / file.name)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder} cannot be written: {error}. Name another folder.") from None


def _write(saved: SavedRun, folder: Path, merge: bool) -> None:
    if isinstance(saved.task, SavesPretrained):
        for parameter in saved.model.parameters:
            parameter.data = parameter.data.clone()  # Views of one buffer would pass for tied weights.
        saved.task.save_pretrained(saved.model.module, folder, merge)
        return
    # Tied tensors go under each of their names, so that load_state_dict takes the file as it is.
    state = saved.model.module.state_dict()
    tensors = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in state.items()
        if torch.is_tensor(tensor)
    }
    save_file(tensors, folder / MODEL_FILE)
