"""A model as flat tensors, and what running it needs: devices, seeds, batches and optimizers."""
