import io
import json
import tarfile

from writers import step_rows


def save_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return path


def write_webdataset(path, episodes):
    """Episodes go on from one tar into the next."""
    members = []
    for number, row in enumerate(step_rows(episodes, "into")):
        members += [(f"{number:06d}.png", row.pop("frame")), (f"{number:06d}.json", json.dumps(row).encode())]
    for number, start in enumerate(range(0, len(members), 20)):
        save_tar(path / f"shard-{number:04d}.tar", members[start : start + 20])
    return path
