"""From samples to tensors: the dataset, the loader, their order and the augmentations."""
