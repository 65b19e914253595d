"""The options of `export`."""

from dataclasses import dataclass

from rl_prep.core.errors import OptionError
from rl_prep.core.options import FITS, Resize, RunOptions, option, resize_option
from rl_prep.sets.choice import Choice


@dataclass(frozen=True, kw_only=True)
class ExportOptions(RunOptions, Choice):
    format: str | None = option(None, "The format to write. It has no default.", choices=("lerobot", "parquet"))
    link: bool = option(False, "Write only LeRobot's metadata, so that lerobot-train reads the frames where they are.")
    fps: int | None = option(None, "For LeRobot, the steps a second, where the store has no whole number.", int, low=1)
    codec: str | None = option(
        None,
        "How frames are kept. png loses nothing. Default: video for LeRobot, and png for Parquet.",
        choices=("video", "png", "jpeg"),
    )
    resize: Resize | None = resize_option()
    fit: str | None = option(None, "How --resize treats another aspect ratio. Default: stretch.", choices=FITS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format is None:
            raise OptionError("Say what to write, with --format lerobot or --format parquet.")
        only_lerobot = {"--link": self.link, "--fps": self.fps, "--codec video": self.codec == "video"}
        if not self.is_lerobot and (given := [flag for flag, value in only_lerobot.items() if value]):
            raise OptionError(f"{given[0]} is for --format lerobot. Leave it out.")
        if self.link and self.codec:
            raise OptionError("--link writes no frames, so --codec cannot apply. Leave one of them out.")

    @property
    def is_lerobot(self) -> bool:
        return self.format == "lerobot"

    @property
    def has_video(self) -> bool:
        return self.is_lerobot and self.codec in (None, "video")
