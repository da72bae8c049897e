"""Scripts that run in vLLM's Python environment. They import nothing of k3rl's."""
