import subprocess
import sys

from episodes import make_episodes
from writers import write_npz

SCRIPT = """
import pathlib, sys, rl_prep.ingest.fetch
from rl_prep.sources.formats.registry import open_source
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.folder import LocalFiles
open_source(LocalFiles(pathlib.Path(sys.argv[1]), None), FetchOptions())
print(sorted({"av", "google.protobuf", "h5py", "huggingface_hub", "pyarrow", "torch", "zarr"} & sys.modules.keys()))
"""


def test_asking_the_formats_imports_none_of_their_libraries(tmp_path):
    source = write_npz(tmp_path / "source", make_episodes([3]))
    done = subprocess.run([sys.executable, "-c", SCRIPT, source], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
