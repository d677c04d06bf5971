"""The engine for encoders. Each segment is a whole sequence that attends both ways, so only equal ones share work."""
