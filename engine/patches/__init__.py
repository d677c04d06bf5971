"""The engine for a `patches` head: a base's vision tower alone, with no language model."""
