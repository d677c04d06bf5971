"""From cases to weights: splits, recipes, learners and losses."""
