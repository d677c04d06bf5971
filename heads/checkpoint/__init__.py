"""Recognising and reading a decider's folder."""
