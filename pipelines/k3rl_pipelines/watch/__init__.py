"""Seeing a run: its warnings, `k3rl status` and `k3rl view`. They read only the run directory, and import no torch."""
