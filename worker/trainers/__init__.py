"""Trainers: the ways in which a worker trains a list of clients on its resident model."""
