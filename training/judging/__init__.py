"""How good a decider's answers are: predictions, bounds, thresholds, metrics and the report."""
