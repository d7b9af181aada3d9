"""Metrics, and what follows from them: a run's history and when it stops."""
