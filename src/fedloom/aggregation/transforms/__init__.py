"""What can happen to an update on its way. Each transform has a worker's half and a master's half in one class."""
