"""What each recipe must give, as slow and obvious loops.

`lacks` says which state the format did not record: "first", "last" or None. An observation is [episode, state].
"""

import numpy as np
from episodes import PAD, read_off

KINDS = ("rollout", "next", "future", "final", "current", "geometric", "random", "pool")


def states(episode, lacks):
    return list(range(lacks == "first", episode.steps + (lacks != "last")))


def window_slots(own, context, stride, pad, pad_end, hop):
    """The states of each window's slots, real or not."""
    for first in range(own[0] - context * stride, own[-1] + 1):
        slots = [first + slot * stride for slot in range(context + 1)]
        starts_well = (first >= own[0] and (first - own[0]) % hop == 0) if hop else (pad or first in own)
        ends_well = slots[-1] <= own[-1] or pad_end or (hop and pad)
        if starts_well and ends_well and any(state in own for state in slots):
            yield slots


def windows(episodes, lacks, context, stride=1, pad=True, actions="into", pad_action=0, pad_end=False, hop=None):
    found = []
    for episode in episodes:
        own = states(episode, lacks)
        for slots in window_slots(own, context, stride, pad, pad_end, hop):
            target = max(state for state in slots if state in own)
            steps = [state - (actions == "into") if state in own else -1 for state in slots]
            first = [state - stride * (actions == "into") for state in slots]
            strides = [
                range(max(at, 0), max(at + stride, 0)) if state in own else ()
                for at, state in zip(first, slots, strict=True)
            ]
            found.append(
                {
                    "pixel_values": [[episode.id, state] if state in own else PAD for state in slots],
                    "actions": [episode.actions[step] if 0 <= step < episode.steps else pad_action for step in steps],
                    "rewards": [
                        sum(episode.rewards[step] for step in passed if step < episode.steps) for passed in strides
                    ],
                    "action_valid": [0 <= step < episode.steps for step in steps],
                    "valid": [state in own for state in slots],
                    "episode": episode.id,
                    "step": own.index(target),
                }
            )
    return found


def pairs(episodes, lacks, length, margin=0, actions="into"):
    """Every pair that may be drawn, by its windows' episodes and steps."""
    full = windows(episodes, lacks, length - 1, pad=False, actions=actions)
    return {
        (first["episode"], first["step"], second["episode"], second["step"]): {
            **{name: [first[name], second[name]] for name in first},
            "labels": sum(second["rewards"]) > sum(first["rewards"]),
        }
        for first in full
        for second in full
        if abs(sum(first["rewards"]) - sum(second["rewards"])) > margin
    }


def critic(episodes, lacks, labels="binary", ramp=5, gamma=0.99, context=0, stride=1, sign=1):
    found = []
    for episode in episodes:
        own = states(episode, lacks)
        events = sorted({min(step + 1, own[-1]) for step, reward in enumerate(episode.rewards) if sign * reward > 0})
        for state in own:
            coming = [event for event in events if event >= state]
            before = max([event for event in events if event < state], default=own[0] - 1)
            if labels == "progress":
                label = own.index(state) / (len(own) - 1) if len(own) > 1 else 1
            elif labels == "return":
                label = sum(gamma**ahead * reward for ahead, reward in enumerate(episode.rewards[state:]))
            elif not coming:
                label = 0
            elif labels == "ramp":
                length = min(ramp, coming[0] - before)
                label = max(length - (coming[0] - state), 0) / length
            else:
                label = gamma ** (coming[0] - state) if labels == "discounted" else coming[0] == state
            found.append({"pixel_values": [episode.id, state], "labels": float(label)})
    if context:
        for sample, window in zip(found, windows(episodes, lacks, context, stride), strict=True):
            sample.update(pixel_values=window["pixel_values"], valid=window["valid"])
    return found


def transitions(episodes, lacks, n_step=1, gamma=0.99):
    found = []
    for episode in episodes:
        own = states(episode, lacks)
        end = episode.steps if episode.terminal else own[-1]
        for step in range(own[0], end):
            reach = min(n_step, end - step)
            terminal = episode.terminal and step + reach == end
            found.append(
                {
                    "observations": [episode.id, step],
                    "actions": episode.actions[step],
                    "rewards": sum(gamma**ahead * episode.rewards[step + ahead] for ahead in range(reach)),
                    "next_observations": [episode.id, step + reach] if step + reach in own else PAD,
                    "terminals": terminal,
                    "truncations": step + reach == end and not terminal,
                    "discounts": 0 if terminal else gamma**reach,
                }
            )
    return found


def check(batch, expected, without=()):
    assert len(batch["index"]) == len(expected)
    for name in expected[0].keys() - set(without):
        got = read_off(batch[name]) if batch[name].ndim >= 4 else batch[name].numpy()
        np.testing.assert_allclose(
            np.array(got, float),
            np.array([sample[name] for sample in expected], float),
            rtol=1e-6,
            atol=1e-30,
            err_msg=name,
        )


def goals(episodes, lacks, batch, convention, gamma=0.99):
    """The goals are random, so this takes those that `batch` names, checks that their kind allows them, and gives
    all that must follow from them."""
    found, steps = [], [(e, step) for e in episodes for step in states(e, lacks)[:-1]]
    everywhere = [[e.id, state] for e in episodes for state in states(e, lacks)]
    drawn = zip(*(batch[name].tolist() for name in ("goal_kind", "goal_episode", "goal_step")), strict=True)
    for (episode, step), (kind, goal_episode, goal_step) in zip(steps, drawn, strict=True):
        own, goal = states(episode, lacks), [goal_episode, goal_step + (lacks == "first")]
        later = [[episode.id, state] for state in own if state > step]
        allowed = {"next": later[:1], "final": later[-1:], "current": [[episode.id, step]], "random": everywhere}
        assert goal in (allowed | {"future": later, "geometric": later})[KINDS[kind]]
        success = goal == [episode.id, step + (convention == "her")]
        terminal = episode.terminal and step + 1 == episode.steps
        found.append(
            {
                "observations": [episode.id, step],
                "actions": episode.actions[step],
                "next_observations": [episode.id, step + 1],
                "goals": goal,
                "rewards": 0 if success else -1,
                "terminals": terminal,
                "truncations": not episode.terminal and step + 1 == own[-1],
                "discounts": 0 if (terminal if convention == "her" else success) else gamma,
            }
        )
    return found
