"""HTTP: the dialects, authentication and limits."""
