"""OpenAI's chat completions protocol, and the server behind `k3rl serve`."""
