"""Loading a model, turning text into tokens, and running a model's parts with hooks."""
