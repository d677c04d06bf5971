"""Fitting a `patches` head: encoding each image once, and learning boxes and outcomes from what was kept."""
