"""Goal-conditioned behaviour cloning on several processes. Run it again with a later --stop-at to resume.

torchrun --nproc-per-node 2 examples/goals.py DATASET CHECKPOINT --stop-at 700
"""

import argparse
from pathlib import Path

import torch
from torch import distributed, nn

import rl_prep


def features(batch):
    return torch.cat([batch["observations"], batch["goals"] - batch["observations"]], 1)


def main(dataset, checkpoint, stop_at):
    torch.manual_seed(0)
    loader = rl_prep.Loader(dataset, 128, infinite=True, drop_last=True)  # takes its rank from torch.distributed
    sample = features(loader.dataset[::10])
    mean, std = sample.mean(0), sample.std(0)
    layers = [nn.Linear(len(mean), 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(128, loader.dataset.num_actions)))
    parts = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 3e-3), "loader": loader}
    say = print if distributed.get_rank() == 0 else lambda text: None
    step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]
        say(f"resumed at step {step}, in epoch {loader.epoch}")
    batches = iter(loader)
    while step < stop_at:
        batch, step = next(batches), step + 1
        logits = model((features(batch) - mean) / std)
        loss = nn.functional.cross_entropy(logits, batch["actions"])
        parts["optimizer"].zero_grad()
        loss.backward()
        parts["optimizer"].step()
        if step == 1 or step % 250 == 0:
            say(
                f"step {step}: loss {loss:.6f}, right action "
                f"{(logits.argmax(1) == batch['actions']).float().mean():.0%}"
            )
    if distributed.get_rank() == 0:  # the loader's state is the same on every rank
        torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, checkpoint)
    say(f"stopped at step {step}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--stop-at", type=int, default=2000)
    arguments = parser.parse_args()
    distributed.init_process_group("gloo")
    main(**vars(arguments))
    distributed.destroy_process_group()  # only now: a model that outlives its group can hang as it is freed
