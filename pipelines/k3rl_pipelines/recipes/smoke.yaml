# Every stage of `tiny` for a few steps. It checks an installation; it is too short to learn the tasks.
extends: tiny

synth: {tasks: 24}
sft: {steps: 80, batch_tokens: 1000}
budgets: {problems: 4, samples: 2}
rl: {steps: 2, problems: 2, samples: 4, pause_at: 0.5}
distill: {steps: 2, problems: 9, pause_at: 0.5}
checkpoint: {seconds: 2}
eval: {tasks: 4}
draft: {episodes: 9, steps: 4, batch_tokens: 500, eval_tasks: 1}
