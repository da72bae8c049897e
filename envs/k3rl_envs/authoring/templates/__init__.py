"""What `k3rl env new` copies."""
