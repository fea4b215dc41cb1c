"""What is predicted: how each kind of target is read, scored and written."""
