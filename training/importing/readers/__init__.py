"""One reader for each kind of trace file."""
