"""What a decider is: questions, answers, segments, formats, calibration and the saved folder."""
