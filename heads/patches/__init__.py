"""The `patches` head: what is learned on the vectors that a frozen vision tower gives for each patch of an image."""
