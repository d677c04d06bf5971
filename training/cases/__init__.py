"""What labelled cases say, for every stage of training."""
