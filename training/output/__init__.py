"""Writing a decider's folder."""
