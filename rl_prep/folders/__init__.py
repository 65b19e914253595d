"""Output folders: the manifest, safe writing, resuming and verifying."""
