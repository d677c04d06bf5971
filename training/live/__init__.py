"""Playing a user's task: rollouts, which make cases, and trials, which measure a decider in control."""
