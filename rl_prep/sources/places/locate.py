"""Telling which place the user means."""

import os
from pathlib import Path

from rl_prep.core.errors import OptionError
from rl_prep.core.options import StrPath
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.folder import LocalFiles


def open_files(source: StrPath, options: FetchOptions) -> tuple[Files, FetchOptions]:
    """The source's files, and the options with whatever a Hub address adds. A path that exists wins over a Hub id."""
    if source and Path(source).expanduser().exists():
        if options.revision:
            raise OptionError(
                f"--revision is for the Hub, but {source} is a path on this machine. Leave it out, or give a URL."
            )
        return LocalFiles(Path(source).expanduser(), options.subdir), options
    from huggingface_hub import constants

    from rl_prep.sources.places.hub import HubFiles
    from rl_prep.sources.places.hub_address import parse_address

    repo, options = parse_address(os.fspath(source), options, constants.ENDPOINT)
    return HubFiles(repo, options.revision, options.subdir), options
