"""Who answers a request: the local model alone, or the upstream and the local model in shadow or fallback mode."""
