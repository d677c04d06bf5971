"""Writing requests, answers and outcomes to a recording."""
