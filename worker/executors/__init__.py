"""The ways in which a worker carries out a piece of work."""
