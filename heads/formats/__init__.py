"""How a request becomes segments and logits: our own formats, and what they share with the published ones."""
