"""A reader for LeRobot, which importing this package registers. It serves what `rl-prep export --link` writes.

`lerobot-train` imports it when it is given `--dataset.discover_packages_path=rl_prep.lerobot`.
"""

from rl_prep.sources.formats.lerobot_meta import READER

try:
    from lerobot.datasets.storage import register_dataset_reader
except ImportError as error:
    raise ImportError(
        f"rl_prep.lerobot needs LeRobot 0.7.1 or later: pip install 'lerobot[training]' ({error})"
    ) from error

register_dataset_reader(READER, "rl_prep.lerobot.reader")
