"""Loading a model, turning text into tokens, and the engine that runs changed forward passes."""
