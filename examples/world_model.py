"""Predict Doom's next frame from the frames before it and the action. Needs nothing but torch.

python examples/world_model.py SHARDS
"""

import random
import sys
from pathlib import Path

import torch
from torch import nn

EPOCHS = 40


class NextFrame(nn.Module):
    """Predicts where each pixel of the last frame moves to."""

    def __init__(self, context, actions):
        super().__init__()
        self.encode = nn.Sequential(nn.Conv2d(3 * context, 32, 4, 2, 1), nn.SiLU(), nn.Conv2d(32, 32, 4, 2, 1))
        self.action = nn.Embedding(actions, 32)
        self.decode = nn.Sequential(nn.SiLU(), nn.Conv2d(32, 32, 3, 1, 1), nn.SiLU(), nn.Conv2d(32, 2, 3, 1, 1))

    def forward(self, frames, action):
        last = frames[:, -1]
        hidden = self.encode(frames.flatten(1, 2)) + self.action(action)[:, :, None, None]
        flow = nn.functional.interpolate(self.decode(hidden), last.shape[2:], mode="bilinear").permute(0, 2, 3, 1)
        still = nn.functional.affine_grid(torch.eye(2, 3).expand(len(last), 2, 3), last.shape, align_corners=False)
        return nn.functional.grid_sample(last, still + 0.1 * flow, padding_mode="border", align_corners=False)


def load(folder):
    return [batch for path in sorted(folder.glob("*.pt")) for batch in torch.load(path, weights_only=True, mmap=True)]


def error(predict, batches):
    """The last slot is the target, with the action that led to it. An episode's first frame has nothing before it."""
    errors = []
    for batch in batches:
        frames, known = batch["pixel_values"], batch["valid"][:, -2]
        errors.append((predict(frames[:, :-1], batch["input_ids"][:, -1]) - frames[:, -1])[known].square())
    return torch.cat(errors).mean()


def main(shards):
    torch.manual_seed(0)
    rng, splits = random.Random(0), {split: load(shards / split) for split in ("train", "val")}
    actions = 1 + max(int(batch["input_ids"].max()) for batches in splits.values() for batch in batches)
    model = NextFrame(splits["train"][0]["valid"].shape[1] - 1, actions)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)

    def report(name, predict):
        with torch.no_grad():
            print(f"{name:24}", *(f"{split} error {error(predict, batches):.4f}" for split, batches in splits.items()))

    report("repeat the last frame", lambda frames, action: frames[:, -1])
    for epoch in range(1, EPOCHS + 1):
        for batch in rng.sample(splits["train"], len(splits["train"])):
            optimizer.zero_grad()
            error(model, [batch]).backward()
            optimizer.step()
        if epoch % 10 == 0:
            report(f"epoch {epoch}", model)
    report("with the wrong actions", lambda frames, action: model(frames, (action + 5) % actions))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
