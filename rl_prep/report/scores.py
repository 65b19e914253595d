"""`inspect --score`: how well a column agrees with a critic set's labels, on each row once."""

from math import prod

import msgspec
import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, shape_text
from rl_prep.core.ranges import firsts_of
from rl_prep.recipes.classes import BINARY
from rl_prep.recipes.critic import Critic
from rl_prep.sets.dataset import Dataset

_BINS, _MISTAKES = 10, 6


def _ranks(values: Array, groups: Array) -> Array:
    """From 1 within each group. Equal values share their mean rank."""
    order = np.lexsort((values, groups))
    values, groups = values[order], groups[order]
    firsts = np.flatnonzero(np.append(True, (values[1:] != values[:-1]) | (groups[1:] != groups[:-1])))
    counts, ranks = np.diff(firsts, append=len(values)), np.empty(len(values))
    ranks[order] = (firsts + (counts + 1) / 2).repeat(counts) - groups.searchsorted(groups)
    return ranks


def _largest(sizes: Array, most: int) -> Array:
    """The places of the largest of those above 0."""
    order = np.argsort(-sizes, kind="stable")[:most]
    return np.asarray(order[sizes[order] > 0])


def _calibration(labels: Array, scores: Array) -> list[Json] | None:
    """Only scores from 0 to 1 can be chances."""
    if scores.min() < 0 or scores.max() > 1:
        return None
    edges = np.linspace(0, 1, _BINS + 1)
    bins = edges[1:-1].searchsorted(scores)
    rows, said, true = (np.bincount(bins, weights, _BINS) for weights in (None, scores, labels))
    return [
        {"low": round(edges[at], 6), "high": round(edges[at + 1], 6), "rows": int(rows[at])}
        | {"mean_score": said[at] / rows[at], "share": true[at] / rows[at]}
        for at in np.flatnonzero(rows)
    ]


def _binary(labels: Array, scores: Array) -> tuple[Json, Array]:
    """The figures, and the places of the worst misses and false alarms. A score at the threshold counts as positive."""
    positives = int(labels.sum())
    figures: Json = {"positives": positives, "calibration": _calibration(labels, scores)}
    figures |= dict.fromkeys(("average_precision", "roc_auc", "threshold", "precision", "recall", "f1"))
    if not 0 < positives < len(labels):
        return figures, np.empty(0, np.int64)
    order = np.argsort(-scores, kind="stable")
    lasts = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # of each score
    found = np.cumsum(labels[order])[lasts]
    precision, recall, f1 = found / (lasts + 1), found / positives, 2 * found / (lasts + 1 + positives)
    best, alarms = int(f1.argmax()), (lasts + 1 - found) / (len(labels) - positives)
    threshold = scores[order[lasts[best]]]
    figures |= {
        "average_precision": np.diff(recall, prepend=0) @ precision,
        "roc_auc": np.trapezoid(np.append(0, recall), np.append(0, alarms)),
        "threshold": threshold,
        "precision": precision[best],
        "recall": recall[best],
        "f1": f1[best],
    }
    false_alarms = order[: lasts[best] + 1][labels[order[: lasts[best] + 1]] == 0]
    misses = _largest(labels * (threshold - scores), _MISTAKES // 2)
    return figures, np.append(misses, false_alarms[: _MISTAKES // 2])


def _graded(labels: Array, scores: Array, episodes: Array) -> tuple[Json, Array]:
    """An episode whose labels or scores never change has no rank correlation."""
    ids, groups, sizes = np.unique(episodes, return_inverse=True, return_counts=True)
    true, said = (_ranks(values, groups) - (sizes[groups] + 1) / 2 for values in (labels, scores))
    shared, spread = np.bincount(groups, true * said), np.bincount(groups, true**2) * np.bincount(groups, said**2)
    correlations = dict(zip(ids[spread > 0].tolist(), shared[spread > 0] / np.sqrt(spread[spread > 0]), strict=True))
    errors = np.abs(scores - labels)
    figures = {
        "mean_absolute_error": errors.mean(),
        "root_mean_squared_error": np.sqrt(np.mean(errors**2)),
        "mean_rank_correlation": np.mean(list(correlations.values())) if correlations else None,
        "episodes": [{"id": id, "rank_correlation": correlations.get(id)} for id in ids.tolist()],
    }
    # Neighbouring rows have much the same error, so each episode gives only its worst.
    worst = np.lexsort((-errors, groups))[firsts_of(sizes)]
    return figures, worst[_largest(errors[worst], _MISTAKES)]


def _of_split(dataset: Dataset, recipe: Critic, split: str, name: str) -> Json:
    samples = dataset.natural_samples(split)
    rows = samples.value_rows(name, *samples.locate(np.arange(len(samples))))
    if not (has_score := rows >= 0).any():
        raise DataError(f"{name!r} has no value on any labelled row of the {split} split. Give --score another column.")
    table = samples.only(np.flatnonzero(has_score)).table(["episode", "step", "labels"])
    scores = dataset.set.columns[name].take(rows[has_score]).reshape(len(table["step"]), -1)
    for row in np.flatnonzero(~np.isfinite(scores).all(1))[:1]:
        place = f"episode {table['episode'][row]}, step {table['step'][row]}"
        raise DataError(f"{name!r} is NaN or infinite at {place}. Leave that episode out with --exclude.")
    found = {}
    for at, target in enumerate(recipe.label_names):
        true, said = (part.reshape(len(scores), -1)[:, at].astype(np.float64) for part in (table["labels"], scores))
        figures, worst = _binary(true, said) if recipe.labels in BINARY else _graded(true, said, table["episode"])
        places = {"episode": table["episode"], "step": table["step"], "label": true, "score": said}
        mistakes = [{key: values[row] for key, values in places.items()} for row in worst]
        found[target] = {"rows": len(true), **figures, "mistakes": mistakes}
    return found


def score_columns(dataset: Dataset) -> list[str]:
    """The derived columns that could be a critic set's scores."""
    wanted = len(dataset.recipe.label_names) if isinstance(dataset.recipe, Critic) else -1
    return [
        name for name, own in dataset.set.columns.items() if own.derived and not own.texts and prod(own.shape) == wanted
    ]


def _checked(dataset: Dataset, column: str) -> tuple[Critic, str]:
    """The recipe, and the column's own name."""
    if not isinstance(recipe := dataset.recipe, Critic):
        raise OptionError(
            f"--score compares a column with a critic set's labels, and {dataset.folder.path} is no critic set. Run "
            "build-critic on the store that has the column, with the options that the critic learned from."
        )
    own, wanted = dataset.set.columns[dataset.set.find(column, "--score")], len(recipe.label_names)
    if prod(own.shape) != wanted or own.texts:
        held = "text" if own.texts else f"the shape {shape_text(own.shape)}"
        raise OptionError(
            f"--score needs {count(wanted, 'number')} a row, as the labels have, but {own.name!r} has {held}."
        )
    return recipe, own.name


def score_figures(dataset: Dataset, column: str) -> Json:
    """For each split, and in it for each target."""
    recipe, name = _checked(dataset, column)
    splits = {split: _of_split(dataset, recipe, split, name) for split in dataset.splits}
    return dict(msgspec.to_builtins({"column": name, "splits": splits}, enc_hook=lambda number: number.item()))
