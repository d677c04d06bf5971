"""A whole model's files, in a folder or on the Hub, before it is known what kind of decider they are."""
