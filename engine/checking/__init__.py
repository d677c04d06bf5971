"""`turnout check`: whether this machine and this model give right answers. `run.py` has the order of the steps."""
