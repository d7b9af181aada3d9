"""The engine on simulated time, in one thread. A seed fixes a job and all its faults, so a failure is a number.

The schedule, `Sites`, the dispatcher, both ends' sessions, the reducers and both halves of a secure sum are the real
ones. Training, sockets and time are simulated, and `world.py` stands in for the loop and its checkpoints.

`python benchmarks/simulation.py --seed N` repeats one schedule and prints its events.
"""
