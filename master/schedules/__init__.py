"""Schedules: who trains on which version."""
