"""Keeping keys, tokens and passwords out of cases, recordings and prompts."""
