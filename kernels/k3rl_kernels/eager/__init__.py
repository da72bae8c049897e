"""The PyTorch version of each operation. It runs wherever Triton does not."""
