"""From logits to probabilities and `x_accept`: temperatures, thresholds, and what each holds for."""
