"""Built-in tasks, imported only when a job names them."""

BUILT_IN = {
    "femnist": "fedloom.tasks.femnist:Femnist",
}
