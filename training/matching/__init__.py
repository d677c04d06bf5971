"""Fitting a `match` head. Every case is learned from, and is also judged by a head that did not learn from it."""
