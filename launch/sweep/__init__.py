"""`fedloom sweep`: many runs from one process that has imported torch."""
