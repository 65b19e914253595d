"""Open the first shard of each folder with plain torch, and print the shapes of a batch."""

import sys

import torch

for folder in sys.argv[1:]:
    batches = torch.load(f"{folder}/train/shard-00000.pt", weights_only=True, mmap=True)
    print(f"{folder}/train/shard-00000.pt holds {len(batches)} batches. The first:")
    for name, tensor in batches[0].items():
        print(f"  {name:14} {list(tensor.shape)!s:22} {tensor.dtype}")
