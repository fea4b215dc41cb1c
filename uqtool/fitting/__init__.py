"""From options to a fitted predictor: the one path of every command that fits."""
