"""Scores that say how much each neuron matters to an answer."""
