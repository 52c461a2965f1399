"""Find one fact's neurons, and judge them against controls."""
