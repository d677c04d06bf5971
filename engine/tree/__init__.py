"""Our own engine, which runs a transformers model over a tree of tokens."""
