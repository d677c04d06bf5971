"""The `match` head: it compares a state with each option, and with the cases that it has learned from."""
