"""From a model's name or folder to a checked backbone."""
