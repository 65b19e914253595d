"""The part of `inspect`'s report that --score adds."""

from rl_prep.cli.terminal import say, say_table, say_wrapped
from rl_prep.core.arrays import Json
from rl_prep.core.messages import count, listing, printable, shell_path
from rl_prep.remote.address import Place

_BINARY = {"average_precision": "avg. precision", "roc_auc": "ROC AUC"}
_BINARY |= {"threshold": "best threshold", "precision": "precision", "recall": "recall"}
_GRADED = {"mean_absolute_error": "mean error", "root_mean_squared_error": "RMS error"}
_GRADED |= {"mean_rank_correlation": "rank correlation"}
_MOST_MISTAKES, _MOST_EPISODES = 12, 5


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _show_details(figures: Json) -> None:
    if bins := figures.get("calibration"):
        rows = [
            [
                f"{own['low']:g} to {own['high']:g}",
                f"{own['rows']:,}",
                _figure(own["mean_score"]),
                _figure(own["share"]),
            ]
            for own in bins
        ]
        say_table(("calibration", "rows", "mean score", "share positive"), rows)
    elif "calibration" in figures:
        say("  No calibration, because the scores leave 0 to 1. For logits, derive their sigmoid.")
    if ranked := [line for line in figures.get("episodes", ()) if line["rank_correlation"] is not None]:
        lowest = sorted(ranked, key=lambda line: line["rank_correlation"])[:_MOST_EPISODES]
        each = listing(f"{line['id']} ({line['rank_correlation']:.2f})" for line in lowest)
        say(f"  The lowest rank correlations of {count(len(ranked), 'episode')}: {each}")


def show_scores(path: Place, score: Json) -> None:
    """With several targets, the mistakes are each one's worst, and the rest is only in the JSON."""
    for split, targets in score["splits"].items():
        first = next(iter(targets.values()))
        say("", f"\n{printable(score['column'])} against the labels: {split}, {count(first['rows'], 'row')}", "bold")
        shown, counted = (_BINARY, ["positives"]) if "positives" in first else (_GRADED, [])
        absent = [name for name, own in targets.items() if own.get("positives") == 0 and len(targets) > 1]
        rows = [
            [name, *(f"{own[key]:,}" for key in counted), *(_figure(own[key]) for key in shown)]
            for name, own in targets.items()
            if name not in absent
        ]
        say_table(("target", *counted, *shown.values()), rows)
        if absent:
            say_wrapped(listing(absent), "  No positives: ")
        if len(targets) == 1:
            _show_details(first)
        each = max(_MOST_MISTAKES // max(len(rows), 1), 1)
        worst = [(name, line) for name, own in targets.items() for line in own["mistakes"][:each]][:_MOST_MISTAKES]
        if worst:
            places = [f"{line['episode']}:{line['step']}" for _, line in worst]
            rows = [
                [place, name, _figure(line["label"]), _figure(line["score"])]
                for place, (name, line) in zip(places, worst, strict=True)
            ]
            say_table(("worst mistakes", "target", "label", "score"), rows, 2)
            say(
                "",
                f"  rl-prep preview {shell_path(path)} -o mistakes.png --at {','.join(dict.fromkeys(places))}",
                "bold",
            )
