"""From a decider's answers on labelled cases to its temperatures, thresholds and guards."""
