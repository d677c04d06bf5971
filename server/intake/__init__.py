"""Letting a request in: who may send it, and reading its body."""
