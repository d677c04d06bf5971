"""Loading weights and adapters onto a device, and whether they fit."""
