# The recipe on SmolLM2-135M and three public data sets. It learns on two cores.
#   k3rl run small                  fetches the data
#   k3rl run small data.root=DIR    reads it from DIR/mawps, DIR/snips and DIR/nl-rx
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}

# A call or a pattern is seldom right at first, and a wrong one shares most of its tokens with the right one. Pushing
# wrong ones down does harm, so these two domains learn only from each group's best attempts. The rate ends at zero.
domains:
  agent:
    env: small/agent
    weight: 2
    rollout: {max_tokens: 112}
    rl:
      advantage: best
      objective: {name: reinforce, scale: none}
      steps: 22
      problems: 64
      samples: 16
      temperature: 1.0
      minibatches: 4
      optimizer: {lr: 1.0e-3, final_lr: 0}
  coding:
    env: small/coding
    weight: 2
    rl:
      advantage: best
      objective: {name: reinforce, scale: none}
      steps: 50
      problems: 48
      samples: 16
      temperature: 1.1
      minibatches: 4
      optimizer: {lr: 1.0e-3, final_lr: 0}
  general: {env: small/general}

# A reply is one line, so there is no effort to vary and no budget to keep.
efforts: [max]
budgets: null
rollout: {max_tokens: 40, max_context: 1024}

placement: {workers: 2}
engine: {max_sequences: 256, cache_gib: 3}

synth: {tasks: 64}

sft:
  epochs: 9
  batch_tokens: 5200
  optimizer: {lr: 2.0e-3, warmup: 0.04}

rl:
  steps: 48
  problems: 24
  samples: 12
  temperature: 1.3
  pause_at: 0.96
  minibatches: 2
  objective: {scale: std}
  optimizer: {lr: 7.0e-4, warmup: 0.08}

# Word problems suffer most from the other experts' adapters, cost least, and have the shortest replies.
distill:
  start: experts
  steps: 40
  problems: 44
  samples: 4
  mix: {general: 6, coding: 3, agent: 2}
  minibatches: 2
  objective: {average: episode}
  optimizer: {lr: 3.0e-4, final_lr: 0, warmup: 0.05}

eval: {tasks: 300, greedy: true}
