"""The vLLM engine: the same formats and heads, on hidden states from vLLM's pooling runner."""
