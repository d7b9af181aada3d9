"""The floor for a big model: send it to one or two workers over gloo, get it back, and take the mean. No training."""

import multiprocessing
from argparse import Namespace

import protocol
import torch
import torch.distributed as dist


def play(rank: int, options: Namespace) -> None:
    workers = range(1, 1 + options.workers)
    dist.init_process_group("gloo", (options.out / "store").as_uri(), world_size=1 + len(workers), rank=rank)
    model = torch.full((options.parameters,), 0.5)
    if rank:
        for _ in range(options.rounds):
            dist.recv(model, 0)
            dist.send(model, 0)
    else:
        uploads, log = [torch.empty_like(model) for _ in workers], protocol.Log(options.out)
        for _ in range(options.rounds):
            transfers = [dist.isend(model, worker) for worker in workers]
            transfers += [dist.irecv(upload, worker) for worker, upload in zip(workers, uploads, strict=True)]
            for transfer in transfers:
                transfer.wait()
            torch.lerp(uploads[0], uploads[-1], 0.5, out=model)
            log.round(len(workers))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    options = protocol.arguments()
    for rank in range(1, 1 + options.workers):
        multiprocessing.get_context("fork").Process(target=play, args=(rank, options)).start()
    play(0, options)
