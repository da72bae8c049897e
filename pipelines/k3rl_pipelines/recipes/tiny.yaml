# The whole recipe on a K3 model of 0.7M parameters, from random weights. It learns on two cores.
stages: [sft, rl, distill, draft]

model:
  k3:
    vocab_size: 512
    hidden: 96
    layers: 4
    res_block: 2
    mla_layers: [2, 4]
    kda_heads: 3
    kda_head_dim: 32
    mla_heads: 4
    q_rank: 48
    kv_rank: 48
    key_dim: 16
    shared_key_dim: 8
    value_dim: 24
    dense_width: 192
    experts: 8
    experts_per_token: 2
    shared_experts: 1
    expert_width: 64
    latent: 64

domains:
  agent: {env: tiny/agent}
  coding: {env: tiny/coding}
  general: {env: tiny/general, weight: 2}

# At this size two workers with one thread each beat one worker with two.
placement: {workers: 2}
engine: {max_sequences: 128, lookup_tokens: 8}
rollout: {max_tokens: 256}

synth: {tasks: 2000}

sft:
  steps: 1300
  batch_tokens: 2200
  micro_batch_tokens: 4096
  optimizer: {lr: 4.0e-3, final_lr: 0}

budgets: {problems: 80, samples: 8}

rl:
  steps: 24
  problems: 4
  samples: 8
  revisit: 1  # an expert goes through its problems hardly more than once
  multipliers: {max: 1.5, high: 0.85, low: 0.63}
  micro_batch_tokens: 4096
  optimizer: {lr: 5.0e-4}

distill:
  steps: 60
  problems: 54
  micro_batch_tokens: 4096
  optimizer: {lr: 7.0e-4, final_lr: 0}  # at 1e-3, a student can forget a rare decision for good

eval: {tasks: 300}

draft:
  episodes: 720
  steps: 130
  batch_tokens: 1500
  optimizer: {lr: 1.0e-2, final_lr: 0}
