"""The nine experts: effort budgets, their RL, and their distillation into one student."""
