"""Learn to see two kinds of rare event in single Crafter frames, with and without oversampling.

python examples/critic.py EPISODES WORK_FOLDER
"""

import sys
from itertools import islice, product
from pathlib import Path

import torch
from torch import nn

import rl_prep

STEPS, SEEDS = 400, 3
EVENTS = {"collects wood": ("ainventory_wood", "increase"), "is hurt": ("ainventory_health", "decrease")}


def train(dataset, seed):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 16, 4, 2), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Conv2d(32, 32, 4, 2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 6 * 6, 1), nn.Flatten(0))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for batch in islice(rl_prep.Loader(dataset, 32, seed=seed, infinite=True), STEPS):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(batch["pixel_values"]), batch["labels"]).backward()
        optimizer.step()
    return model


def main(episodes, work):
    store = rl_prep.fetch(episodes, work / "crafter", overwrite=True)
    for (event, (target, when)), oversample in product(EVENTS.items(), (False, True)):
        recipe = rl_prep.Critic(target=target, when=when, oversample=oversample, size=500)
        found = false_alarms = events = 0
        for seed in range(SEEDS):  # each seed holds out other episodes, which keep their natural share of events
            dataset = rl_prep.build(store, work / "critic", recipe, val=0.3, seed=seed, overwrite=True)
            model, held_out = train(dataset, seed), rl_prep.EpisodeDataset(dataset, split="val")[:]
            with torch.no_grad():
                said, true = model(held_out["pixel_values"]) > 0, held_out["labels"] == 1
            found, false_alarms = found + int((said & true).sum()), false_alarms + int((said & ~true).sum())
            events += int(true.sum())
        precision = f"{found / (found + false_alarms):.2f}" if found + false_alarms else "undefined"
        print(f"{event}, oversample={oversample}: precision {precision}, recall {found / events:.2f}", end=" ")
        print(f"({found} of {events} held-out events found, {false_alarms} false alarms)")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
