"""Answering a table with a decider, and writing the answers back as columns."""
