"""From traces to cases, to a trained decider, to thresholds and a report."""
