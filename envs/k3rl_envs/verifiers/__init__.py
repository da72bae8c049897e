"""Verifiers: from a response to a reward of 0 or 1."""
