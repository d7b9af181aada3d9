"""Top-k with error feedback (Stich et al. 2018): a client sends its delta's k largest values, and the rest later.

fedloom run examples/digits.yaml algorithm=examples/top_k.py:TopK algorithm.k=1000 out=runs/top-k
"""

from typing import Any

import torch

import fedloom


class TopK(fedloom.Algorithm):
    keeps_client_state = True

    def __init__(self, k: int = 1000) -> None:
        if k < 1:
            raise fedloom.InputError("algorithm.k must be at least 1.")
        self.k = k

    def uploads(self) -> dict[str, fedloom.Upload]:
        uploads = super().uploads()  # buffers, such as BatchNorm's, are averaged as usual
        dense = uploads.pop("parameters")
        # Each client picks other places, so its tensors cannot be added to the others' on the way.
        uploads["values"] = fedloom.Upload(self.k, "each", dense.dtype)
        uploads["indices"] = fedloom.Upload(self.k, "each", torch.int32)
        return uploads

    def upload(self, client: Any) -> dict[str, torch.Tensor]:
        upload = super().upload(client)
        delta = upload.pop("parameters") + client.state.get("unsent", 0)
        indices = delta.abs().topk(min(self.k, len(delta))).indices
        client.state["unsent"] = delta.index_fill(0, indices, 0)
        return upload | {"values": delta[indices], "indices": indices.int()}

    def update(self, server: Any, updates: Any) -> None:
        mean = self.layout.zeros()
        for client in updates.clients:
            mean.index_add_(0, client.tensors["indices"], client.tensors["values"], alpha=client.weight)
        updates.tensors["parameters"] = mean
        super().update(server, updates)
