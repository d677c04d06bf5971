"""`turnout review`: a decider's mistakes, doubtful labels and the cases to label next, as a table to fill in."""
