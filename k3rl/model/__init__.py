"""Two model families, the K3 core and Hugging Face causal LMs, behind `base.LanguageModel`."""
