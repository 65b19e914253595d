"""What the page can ask for. No request names a file: only episodes, cameras and columns of the one open folder."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rl_prep.core.arrays import Json
from rl_prep.core.errors import OptionError
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import ReadyMadeManifest
from rl_prep.remote.address import Place
from rl_prep.report.scores import score_columns
from rl_prep.sets.dataset import Dataset, open_dataset
from rl_prep.viewing.audit import Audit
from rl_prep.viewing.episode import Episode
from rl_prep.viewing.marks import Mark, Marks
from rl_prep.viewing.table import PAGE_ROWS, EpisodeTable, Labels

if TYPE_CHECKING:
    from rl_prep.viewing.samples import SamplePages

_CHECKED_PIXELS = 5_000_000_000  # up to here the frames are checked unasked, which takes about a minute of one core
_LISTED_PLACES = 100
_BYTES = "application/octet-stream"


def as_json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _whole(request: Request, name: str, usual: int = 0) -> int:
    text = request.path_params.get(name) or request.query_params.get(name) or str(usual)
    if not (text.isascii() and text.removeprefix("-" * (name == "id")).isdigit() and len(text) < 21):
        raise OptionError(f"The {name} must be a whole number, not {text!r}.")
    return int(text)


class Samples:
    """The answers that any folder has."""

    def __init__(self, folder: Folder, dataset: Dataset | None) -> None:
        self._folder, self._dataset = folder, dataset

    @cached_property
    def _pages(self) -> "SamplePages":
        from rl_prep.viewing.samples import SamplePages

        return SamplePages(self._folder.path, self._dataset)

    def _about(self) -> Json:
        manifest = self._folder.manifest
        about = {"name": self._folder.path.name, "path": str(self._folder.path), "kind": manifest.title}
        if self._dataset:
            recipe, splits, batches = self._dataset.recipe.name, self._dataset.splits, self._dataset.batches
            has_frames = bool(self._dataset.set.cameras)
        else:
            assert isinstance(manifest, ReadyMadeManifest)
            recipe, splits, batches = manifest.selection.recipe, list(manifest.shards), manifest.batches
            has_frames = bool(manifest.frame_keys)
        scores = score_columns(self._dataset) if self._dataset else []
        normalize = batches.normalize if has_frames else None
        return about | {"recipe": recipe, "splits": splits, "normalize": normalize, "scores": scores}

    def _samples(self, request: Request) -> Response:
        asked, seed = request.query_params, _whole(request, "seed")
        if at := asked.get("at"):
            return as_json(self._pages.at(at, seed))
        split, score = asked.get("split", "train"), asked.get("score")
        return as_json(self._pages.mistakes(split, score) if score else self._pages.some(split, seed))

    def routes(self) -> list[Route]:
        return [Route("/about", lambda _: as_json(self._about())), Route("/samples", self._samples)]

    def close(self) -> None:
        return


class Episodes(Samples):
    """And those of a folder that has whole episodes."""

    def __init__(self, folder: Folder, dataset: Dataset, path: Place) -> None:
        super().__init__(folder, dataset)
        self._set, self._table = dataset.set, EpisodeTable(dataset)
        self._marks, self._audit = Marks(dataset, path), Audit(folder.path)
        self._episode: Callable[[int], Episode] = lru_cache(8)(lambda id: Episode(self._set, self._table.place(id)))

    def _about(self) -> Json:
        sizes = {"episodes": len(self._set.episodes), "rows": len(self._set.episodes.rows()), "fps": self._set.fps}
        return super()._about() | sizes | {"columns": self._table.columns, "choices": self._table.choices}

    def _chosen(self, request: Request) -> tuple[np.ndarray[Any, Any], Labels]:
        marks = {id: ["drop" if mark.drop else "spans"] for id, mark in self._marks.read().items()}
        labels, asked = {"findings": self._audit.kinds, "marks": marks}, request.query_params
        return self._table.order({key: asked.getlist(key) for key in asked}, labels), labels

    def _episodes(self, request: Request) -> Response:
        places, labels = self._chosen(request)
        start = min(_whole(request, "page"), max(len(places) - 1, 0) // PAGE_ROWS) * PAGE_ROWS
        rows = [self._table.row(place, labels) for place in places[start : start + PAGE_ROWS].tolist()]
        return as_json({"total": len(places), "start": start, "each": PAGE_ROWS, "rows": rows})

    def _one(self, request: Request) -> Response:
        """With its neighbours in the table as that is filtered and sorted."""
        places, labels = self._chosen(request)
        place = self._table.place(id := _whole(request, "id"))
        at = next(iter(np.flatnonzero(places == place).tolist()), -1)
        near = {"previous": at - 1, "next": at + 1}
        about = {name: str(self._table.ids[places[own]]) for name, own in near.items() if 0 <= own < len(places)}
        mark = self._marks.read().get(id, Mark())
        own = {"spots": self._audit.of_episode(id), "drop": mark.drop, "spans": mark.spans}
        return as_json({**self._table.row(place, labels), **self._episode(id).about(), **about, **own})

    def _frames(self, request: Request) -> Response:
        asked, episode = request.query_params, self._episode(_whole(request, "id"))
        frames = episode.frames(
            asked.get("camera", ""), _whole(request, "start"), _whole(request, "count", 1), "exact" in asked
        )
        return Response(frames, media_type=_BYTES)

    def _values(self, request: Request) -> Response:
        values = self._episode(_whole(request, "id")).values(request.query_params.get("column", ""))
        return Response(values, media_type=_BYTES)

    def _thumbnail(self, request: Request) -> Response:
        data, kind = Episode(self._set, self._table.place(_whole(request, "id"))).thumbnail()
        return Response(data, media_type=kind, headers={"Cache-Control": "private, max-age=86400"})

    def _findings(self, request: Request) -> Response:
        """The first look starts the check of a local folder. A POST starts one of everything."""
        audit, cameras = self._audit, self._set.cameras.values()
        pixels = len(self._set.episodes.rows()) * sum(
            height * width for own in cameras for height, width in own.sizes[:1]
        )
        if request.method == "POST":
            audit.start("frames")
        elif not (audit.checked or audit.error or any(own.is_remote for own in self._set.streams.values())):
            audit.start(*["numbers"] * bool(pixels), *["frames"] * (pixels <= _CHECKED_PIXELS))
        state, findings = {"running": audit.running, "checked": audit.checked, "error": audit.error}, []
        for finding in audit.findings:
            places = zip(map(str, finding["episodes"][:_LISTED_PLACES]), finding["steps"], strict=False)
            told = {key: finding.get(key) for key in ("kind", "message", "remedy", "command")}
            findings.append(told | {"places": list(places), "episodes": len(finding["episodes"])})
        return as_json(state | {"findings": findings})

    async def _mark(self, request: Request) -> Response:
        self._table.place(id := _whole(request, "id"))
        mark = await run_in_threadpool(self._marks.put, id, await request.body())
        return as_json({"drop": mark.drop, "spans": mark.spans})

    def routes(self) -> list[Route]:
        return [
            *super().routes(),
            Route("/episodes", self._episodes),
            Route("/episodes/{id}", self._one),
            Route("/episodes/{id}/frames", self._frames),
            Route("/episodes/{id}/values", self._values),
            Route("/episodes/{id}/thumbnail", self._thumbnail),
            Route("/episodes/{id}/mark", self._mark, methods=["PUT"]),
            Route("/findings", self._findings, methods=["GET", "POST"]),
            Route("/marks", lambda _: as_json(self._marks.summary())),
            Route("/spans.csv", lambda _: Response(self._marks.spans_file(), media_type="text/csv")),
        ]

    def close(self) -> None:
        self._audit.close()


def open_answers(path: Place) -> Samples:
    folder = Folder(path.resolve() if isinstance(path, Path) else path)
    if isinstance(folder.manifest, ReadyMadeManifest):
        return Samples(folder, None)
    return Episodes(folder, open_dataset(folder.path), path)
