"""Change activations, attention or weights, and measure the answer."""
