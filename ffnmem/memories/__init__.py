"""What fires a neuron's key, and what its value says."""
