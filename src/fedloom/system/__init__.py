"""Files, processes and terminals. Knows nothing of learning, and imports no torch."""
