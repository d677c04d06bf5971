"""The hosted API behind this server."""
