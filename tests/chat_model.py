"""A very small Llama with a tokenizer and a chat template."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def save_chat_model(folder, seed=0, hidden=16, swapped=False):
    """With `swapped`, two tokens change places, so the vocabulary differs but its size does not."""
    import transformers

    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens[:2] = tokens[1::-1] if swapped else tokens[:2]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)
    sizes = {"hidden_size": hidden, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in special.items()}
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes, **ids)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
