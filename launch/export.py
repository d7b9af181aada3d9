"""`fedloom export`: writing a saved run's model for use without fedloom."""

import logging
import tempfile
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from fedloom.errors import InputError
from fedloom.launch.saved import SavedRun
from fedloom.master.store.sites import SiteFiles
from fedloom.model.build import (
    MODEL_FILE,
    warn_of_unsaved,
)
from fedloom.model.load_check import Unsaved
from fedloom.system.text import some_of
from fedloom.task import is_built_in
from fedloom.tasks.description import describe
from fedloom.tasks.llm.own import save_own

log = logging.getLogger(__name__)


@runtime_checkable
class SavesPretrained(Protocol):
    """A task whose models have a format of their own."""

    def save_pretrained(self, model: nn.Module, folder: Path, merge: bool) -> None: ...


def _become_for_export(saved: SavedRun, client: str, sites: Path | None) -> None:
    algorithm = saved.plan.algorithm
    # A layer may note anything as it runs.
    if is_built_in(type(algorithm).personalize) or saved.plan.own_models_need_data:
        saved.become(client, sites)
        return
    before = Unsaved(saved.model)
    saved.become(client, sites)
    after = Unsaved(saved.model)
    lost = after.attributes_since(before) + (after.frozen_since(before) if saved.task.frozen_base else [])
    if lost:
        raise InputError(
            f"the algorithm's personalize() changes {some_of(lost)} of the model, which an export may lack, so it "
            "would not be the model that was scored. Have it change only trainable parameters and buffers."
        )


def export(run: Path, folder: Path, merge: bool, client: str | None = None, sites: Path | None = None) -> None:
    """Write the global model, or a client's own, in the task's format or else as its whole `state_dict`."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Name a new or an empty folder.")
    saved = SavedRun(run, runs_model=False)
    if client is not None:
        if not any(client in site.ids for site in SiteFiles(saved.folder).read()[0]):
            raise InputError(f"--client: the run has no client {client!r}. Its clients.json names those that trained.")
        if not saved.plan.personal:
            log.warning("in this run, every client has the global model")
        if saved.plan.own_models_need_data:
            saved = SavedRun(run)
        _become_for_export(saved, client, sites)
        saved.model.module.cpu()
    elif sites:
        raise InputError("--site-dir is where a client's own model lies. Add --client ID, or remove it.")
    elif not saved.model.layout.is_whole:
        log.warning("the tensors of client.local are untrained in the global model. For a whole one, add --client ID")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Files appear once all are written, so a full disk leaves no half model to be loaded.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
            _write(saved, Path(staging), merge)
            if client is not None or saved.model.layout.is_whole:
                describe(saved.task, Path(staging))
            for file in Path(staging).iterdir():
                file.rename(folder / file.name)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder} cannot be written: {error}. Name another folder.") from None


def _write(saved: SavedRun, folder: Path, merge: bool) -> None:
    for parameter in saved.model.parameters:
        parameter.data = parameter.data.clone()  # Views of one buffer would pass for tied weights.
    if isinstance(saved.task, SavesPretrained):
        saved.task.save_pretrained(saved.model.module, folder, merge)
        return
    # Tied tensors go under each of their names, so that load_state_dict takes the file as it is.
    state = save_own(saved.task, saved.model.module, folder, merge).state_dict()
    warn_of_unsaved(state)
    tensors = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in state.items()
        if torch.is_tensor(tensor)
    }
    save_file(tensors, folder / MODEL_FILE)
