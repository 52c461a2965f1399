"""The parts of the study of editing."""
