"""Which features of a job cannot be combined: `features.py` names them, `table.py` pairs them, `check.py` refuses."""
