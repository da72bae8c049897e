# The released Kimi K3 with every weight trained, on 32 nodes of 8 B300 GPUs: 28 train and 4 generate.
# These settings are starting points. They were not run on hardware.
extends: k3

model: {lora: null}

# A worker holds whole experts, so the team should divide the 896 of a layer.
placement: {workers: 224, expert_workers: 224}
parallel: {experts: 224, context: 112}
engine: {separate: true, replicas: 4, max_sequences: 128}

sft: {steps: 100, batch_tokens: 2097152, optimizer: {lr: 1.0e-5}}
rl: {optimizer: {lr: 1.0e-6}}
distill: {optimizer: {lr: 2.0e-6}}
