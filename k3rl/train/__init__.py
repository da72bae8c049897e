"""One trainer for SFT, RL and distillation."""
