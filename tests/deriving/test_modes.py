"""Modules run in evaluation mode, however a function reaches them, and are left as they were found."""

import builtins
from copy import deepcopy
from functools import partial

import pytest
import torch
from episodes import everything

from rl_prep import RlPrepError, Windows, derive

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.frozen = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2).eval()

    def forward(self, states):
        return torch.nn.functional.dropout(self.frozen(self.norm(states)), 0.5, self.training)


class OnBatches(Net):
    def forward(self, batch):
        return super().forward(batch["observations"][:, 0])


def through(call):
    return lambda batch: call(batch["observations"][:, 0])


def hidden(net, monkeypatch):
    """Nothing that the function refers to leads to the module."""
    monkeypatch.setattr(builtins, "hidden_net", net, raising=False)
    return through(lambda states: builtins.hidden_net(states))


WAYS = {
    "called": (Net, lambda net, _: through(net)),
    "itself": (OnBatches, lambda net, _: net),
    "a method": (Net, lambda net, _: through(partial(net.forward))),
    "hidden": (Net, hidden),
    "scripted": (lambda: torch.jit.script(Net()), lambda net, _: through(net)),
    "compiled": (Net, lambda net, _: through(torch.compile(net, backend="eager", fullgraph=True))),
}


@pytest.mark.parametrize(("make", "reach"), WAYS.values(), ids=WAYS)
def test_no_dropout_is_stored_and_the_module_is_unchanged(make, reach, store, tmp_path, monkeypatch):
    net = make()
    weights, modes = deepcopy(net.state_dict()), [part.training for part in net.modules()]
    out = derive(store, tmp_path / "out", name="z", function=reach(net, monkeypatch), obs="state")
    batch = everything(out, Windows(context=0, obs="z"))
    states = torch.stack([batch["episode"], batch["step"]], 1).float()
    torch.testing.assert_close(batch["observations"][:, 0], Net().eval()(states))
    torch.testing.assert_close(net.state_dict(), weights)
    assert [part.training for part in net.modules()] == modes == [True, True, False]


def test_the_modes_come_back_after_a_failure(store, tmp_path):
    net = Net()
    with pytest.raises(RlPrepError, match="NaN"):
        derive(store, tmp_path / "out", name="z", function=through(lambda states: net(states) / 0), obs="state")
    assert net.training and net.norm.training and not net.norm.num_batches_tracked
