# `tiny`'s model with a vision tower, from random weights. It learns on two cores to crop a picture and read the crop.
stages: [sft, rl]
efforts: [max]

model:
  k3:
    vocab_size: 512
    hidden: 96
    layers: 3
    res_block: 2
    mla_layers: [2, 3]
    kda_heads: 3
    kda_head_dim: 32
    mla_heads: 4
    q_rank: 48
    kv_rank: 48
    key_dim: 16
    shared_key_dim: 8
    value_dim: 24
    dense_width: 192
    experts: 4
    experts_per_token: 2
    shared_experts: 1
    expert_width: 64
    latent: 64
    # A token covers 8 x 8 pixels: a panel of the reduced picture, or a quarter of a label.
    vision: {hidden: 32, layers: 1, heads: 2, qkv_width: 32, mlp_width: 64, patch: 4, rows: 6, columns: 6}

domains:
  general: {env: visual, options: {max_side: 64}}

placement: {workers: 2, expert_workers: 2}
engine: {max_sequences: 128, lookup_tokens: 8}
rollout: {max_tokens: 256}

synth: {tasks: 4000}

sft:
  steps: 900
  batch_tokens: 2600
  micro_batch_tokens: 4096
  optimizer: {lr: 4.0e-3, final_lr: 0}

budgets: null

rl:
  steps: 24
  problems: 8
  samples: 8
  micro_batch_tokens: 4096
  optimizer: {lr: 5.0e-4, final_lr: 0}

eval: {tasks: 300}
