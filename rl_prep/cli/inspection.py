"""The report of `inspect`. It fits the terminal's width, and ends with the findings and any scores."""

from collections import defaultdict

import numpy as np

from rl_prep.cli.scores import show_scores
from rl_prep.cli.terminal import out, say, say_table, say_wrapped
from rl_prep.cli.views import show_keys, show_splits
from rl_prep.core.arrays import Array, Json
from rl_prep.core.ids import ids_text
from rl_prep.core.messages import count, listing, printable, shape_text, size_text
from rl_prep.disk.manifest import ExportManifest, Manifest, ReadyMadeManifest, StoreManifest
from rl_prep.remote.address import Place

_BAR, _MOST_COLUMNS, _MOST_DIMENSIONS, _MOST_RANGES = 30, 12, 20, 20
_DIMENSION_FIGURES = ("min", "q01", "q50", "q99", "max", "mean", "std")


def _heading(text: str, style: str = "bold") -> None:
    say("", f"\n{printable(text)}", style)


def _numbers(column: Json, key: str) -> Array:
    return np.array(column[key], float).reshape(-1)


def _number(value: float) -> str:
    if not np.isfinite(value):
        return "-"
    return f"{value:.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def _column_row(name: str, column: Json) -> list[str]:
    """Of a vector, only the extremes: a mean over its dimensions would mean nothing."""
    low, high = (
        np.fmin.reduce(_numbers(column, "min"), initial=np.nan),
        np.fmax.reduce(_numbers(column, "max"), initial=np.nan),
    )
    moments = [_number(values[0]) if len(values := _numbers(column, key)) == 1 else "" for key in ("mean", "std")]
    kind = "text" if "texts" in column else column["dtype"]
    return [name, kind, shape_text(column["shape"]), _number(low), _number(high), *moments]


def _show_columns(summary: Json) -> None:
    columns = summary["columns"]
    roles = {name: f" ({role})" for role, name in summary["roles"].items() if name.removesuffix("s") != role}
    leading = {*summary["roles"].values(), summary["state"]}
    ranked = sorted(
        columns,
        key=lambda name: (
            name not in leading,
            columns[name]["min"] == columns[name]["max"],
            not columns[name]["shape"],
        ),
    )
    _heading("Columns, over the training split")
    rows = [_column_row(name + roles.get(name, ""), columns[name]) for name in ranked[:_MOST_COLUMNS]]
    say_table(("column", "type", "shape", "min", "max", "mean", "std"), rows, 3)
    if others := ranked[_MOST_COLUMNS:]:
        say_wrapped(listing(others), f"{len(others):,} more in --json: ")


def _show_dimensions(name: str, column: Json) -> None:
    if "q50" not in column or len(low := _numbers(column, "min")) < 2:
        return
    labels, figures = column.get("dimensions", range(len(low))), [_numbers(column, key) for key in _DIMENSION_FIGURES]
    varied = np.flatnonzero(low != _numbers(column, "max"))
    _heading(f"Dimensions of {name}")
    rows = [[str(labels[at]), *(_number(values[at]) for values in figures)] for at in varied[:_MOST_DIMENSIONS]]
    say_table(("dimension", *_DIMENSION_FIGURES), rows)
    if len(rows) < len(low):
        say(f"{len(low) - len(rows):,} more in --json, of which {len(low) - len(varied):,} are constant.")


def _show_bars(bins: list[Json]) -> None:
    most, mark = max((entry["count"] for entry in bins), default=1), "█" if out.encoding.startswith("utf") else "#"
    for entry in bins:
        span = f"{entry['low']:.4g}" + (f" to {entry['high']:.4g}" if entry["high"] != entry["low"] else "")
        say(f"  {span:>24} {entry['count']:>11,} {mark * -(-_BAR * entry['count'] // most)}")


def _outline(bins: list[Json]) -> str:
    """A histogram in ten characters."""
    marks = " ▁▂▃▄▅▆▇█" if out.encoding.startswith("utf") else " .:-=+*%#"
    middles, counts = [entry["low"] / 2 + entry["high"] / 2 for entry in bins], [entry["count"] for entry in bins]
    places = np.interp(middles, [bins[0]["low"], bins[-1]["high"]], [0, 9.999]).astype(int)
    totals = np.bincount(places, counts, 10)
    return "".join(marks[level] for level in np.ceil(8 * totals / totals.max()).astype(int))


def _show_histogram(title: str, bins: list[Json]) -> None:
    _heading(title.capitalize())
    dimensions = defaultdict(list)
    for entry in bins:
        dimensions[entry.get("dimension")].append(entry)
    if None in dimensions:
        _show_bars(bins)
        return
    varied = [(name, own) for name, own in dimensions.items() if len(own) > 1][:_MOST_DIMENSIONS]
    rows = [[str(name), _number(own[0]["low"]), _outline(own), _number(own[-1]["high"])] for name, own in varied]
    say_table(("dimension", "min", "histogram", "max"), rows)


def _show_episodes(summary: Json) -> None:
    lengths, table = summary["lengths"], summary["episode_table"]
    if summary["parents"]:
        say_wrapped(listing(summary["parents"]), "reads from: ", "bold")
    say(f"{lengths['min']:,} to {lengths['max']:,} rows, median {lengths['median']:,.0f}", "lengths: ", "bold")
    if returns := [line["return"] for line in table if line["return"] is not None]:
        low, middle, high = map(_number, np.quantile(returns, [0, 0.5, 1]))
        say(f"{low} to {high}, median {middle}", "returns: ", "bold")
    ends = f"{count(summary['terminations'], 'termination')}, {count(summary['timeouts'], 'time-out')} or stopped"
    say(ends, "ends: ", "bold")
    if tasks := dict.fromkeys(line["task"] for line in table if isinstance(line["task"], str)):
        say_wrapped(listing(map(repr, tasks), 3), "tasks: ", "bold")
    for name, camera in summary["cameras"].items():
        levels = "".join(
            f", {key} {' '.join(f'{value:.1f}' for value in camera[key])}" for key in ("mean", "std") if key in camera
        )
        sizes = listing(shape_text([camera["channels"], *size]) for size in camera["sizes"])
        sizes += " in metres" * ("depth" in camera)
        say_wrapped(f"{name}, {sizes}, stored as {listing(camera['stored_as'])}{levels}", "camera: ", "bold")
    if summary["val_episodes"]:
        say_wrapped(listing(summary["val_episodes"], 12), "val episodes: ", "bold")


def _show_findings(summary: Json) -> None:
    findings = summary["findings"]
    if not findings:
        _heading("No findings.", "bold green")
        return
    _heading(f"Findings ({len(findings)}) ".ljust(min(out.width, 80), "="), "bold yellow")
    for finding in findings:
        say("")
        say_wrapped(finding["message"], f"{finding['kind']}: ", "bold yellow")
        if finding["episodes"]:
            say_wrapped(listing(ids_text(finding["episodes"]).split(","), _MOST_RANGES), "  Episodes: ")
        say_wrapped(finding["remedy"], "  ")
        if "command" in finding:
            say("", f"  {printable(finding['command'])}", "bold")  # never wrapped, so that it can be pasted
    if dropped := len({id for finding in findings for id in finding["exclude"]}):
        say("")
        if dropped == summary["episodes"]:
            say_wrapped("Every episode has a finding, so this would keep none. Try the other remedies first:")
        else:
            say_wrapped(f"To drop {dropped:,} of {count(summary['episodes'], 'episode')}, give a build-* command:")
        say("", f"  --exclude {summary['exclude']}", "bold")  # never wrapped, so that it can be pasted


def show_inspection(path: Place, manifest: Manifest, summary: Json) -> None:
    source = manifest.source
    size = f"{size_text(summary['bytes'])} in {count(summary['files'], 'file')}"
    say_wrapped(f"{manifest.title}, {size}", f"{printable(str(path))}: ", "bold")
    commit = f" at commit {source.commit}" if source.commit else ""
    say_wrapped(f"{source.name} ({source.format}){commit}", "source: ", "bold")
    say(f"{summary['episodes']:,}, with {count(summary['rows'], 'row')}", "episodes: ", "bold")
    say(summary["alignment"], "alignment: ", "bold")
    if not isinstance(manifest, StoreManifest | ExportManifest):
        options = [f"{name}={value}" for name, value in manifest.selection.options.items() if value not in (None, [])]
        say_wrapped(f"{manifest.selection.recipe} ({listing(options, 20)})", "recipe: ", "bold")
        show_splits(manifest.selection)
    if "batches" in summary:
        say_wrapped(listing(f"{name}={value}" for name, value in summary["batches"].items()), "batches: ", "bold")
    if isinstance(manifest, ReadyMadeManifest):
        show_keys(manifest.keys)
        return
    _show_episodes(summary)
    _show_columns(summary)
    for source, own in summary.get("sources", {"": summary}).items():
        for name in (name for name in (summary["state"], summary["roles"].get("action")) if name in own["columns"]):
            _show_dimensions(f"{name} in {source}" if source else name, own["columns"][name])
    for title, bins in summary["histograms"].items():
        if bins:
            _show_histogram(title, bins)
    _show_findings(summary)
    if "score" in summary:
        show_scores(path, summary["score"])
