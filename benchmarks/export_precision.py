"""What saving in BF16 would lose of a short LoRA update to SmolLM2, and what an export's own precision loses."""

import json
import tempfile

import torch
import transformers

import k3rl
from k3rl.model import lora

NAME, STEPS, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 3, 5e-5  # as in the distillation of `math`

model, tokenizer = k3rl.load_model(NAME), transformers.AutoTokenizer.from_pretrained(NAME)
texts = "Ann has 3 boxes of 12 pens and gives 7 away, so 29 are left.", "A train goes 60 km in 45 minutes. How fast?"
trained, unseen = (tokenizer(text, return_tensors="pt").input_ids for text in texts)
start = model(unseen).logits.detach()
lora.add_adapter(model, rank=16, alpha=32, seed=0)
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], LR)
for _ in range(STEPS):
    torch.nn.functional.cross_entropy(model(trained).logits[0, :-1], trained[0, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
lora.merge_adapter(model)
evaluated = model(unseen).logits.detach()
figures = {"the update": (evaluated - start).abs().max().item()}
for name, exact in ("saved in BF16", False), ("as exported", True):
    with tempfile.TemporaryDirectory() as folder:
        k3rl.save_model(model, folder, training_state=exact)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        figures[name] = (theirs(unseen).logits - evaluated).abs().max().item()
print(json.dumps({"largest change of a logit": figures}))
