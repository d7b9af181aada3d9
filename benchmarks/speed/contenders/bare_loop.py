"""FedAvg on many clients as a plain PyTorch loop, on one thread."""

import random

import common
import protocol
import torch


def main() -> None:
    options = protocol.arguments()
    torch.manual_seed(0)
    sampler = random.Random(0)
    x, y = (tensor.to(options.device) for tensor in common.fashion(options.data, "train"))
    model = common.lenet().to(options.device)
    weights = [parameter.detach() for parameter in model.parameters()]
    shared, log = [weight.clone() for weight in weights], protocol.Log(options.out)
    for _ in range(options.rounds):
        total = [torch.zeros_like(weight) for weight in weights]
        for client in sampler.sample(range(common.CLIENTS), common.COHORT):
            torch._foreach_copy_(weights, shared)
            loss = common.train(model, *common.share(x, y, client))
            torch._foreach_add_(total, weights)
        shared = torch._foreach_div(total, common.COHORT)
        loss.item()  # waits for a GPU
        log.round(common.COHORT)
    torch._foreach_copy_(weights, shared)
    log.write(test={"accuracy": common.accuracy(model, options.data)})


if __name__ == "__main__":
    main()
