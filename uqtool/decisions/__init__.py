"""What follows from a prediction: sets, intervals, abstention and outlier flags."""
