import warnings

#: The modules that are ours: the package, the tests, and the task files that jobs name.
OURS = r"(fedloom|support|tests)\.|\w+_[0-9a-f]{8}$"
DEPRECATIONS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)

# For the processes that tests fork. `conftest.py` does the same for the tests' own.
for category in DEPRECATIONS:
    warnings.filterwarnings("error", category=category, module=OURS)
