"""Whether each calibrated question is still safe to answer here: drift, and a running test of its promise."""
