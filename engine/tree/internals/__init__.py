"""All that the tree engine takes from other libraries beyond their public interfaces, in a module for each library.

Any release of theirs may change these. `tests/engine/test_internals.py` then fails, and names what changed.
"""
