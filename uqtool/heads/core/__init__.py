"""What the heads share. It imports no method."""
