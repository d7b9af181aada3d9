"""`client.lockstep`: a group's clients take each step together, as one batched pass."""
