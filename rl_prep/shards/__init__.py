"""`shard`: compact and ready-made .pt files."""
