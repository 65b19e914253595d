import ast
import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rl_prep.disk.npy import load_array, read_header


def test_no_two_threads_parse_a_header_at_once(tmp_path, monkeypatch):
    for number in range(8):  # a header that was seen before is not parsed again
        np.save(tmp_path / f"{number}.npy", np.arange(977 + number, dtype="<i2"))
    parse, inside, crowds = ast.literal_eval, [], []

    def watched(text):
        inside.append(text)
        time.sleep(0.002)  # lets another thread in, as a finalizer does in the middle of a parse
        crowds.append(len(inside))
        return parse(inside.pop())

    def read(number):
        with open(path := tmp_path / f"{number}.npy", "rb") as file:
            return read_header(file), file.read(4), load_array(path)[-1]

    monkeypatch.setattr(ast, "literal_eval", watched)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(read, range(8)))
    assert results == [(((size,), False, np.dtype("<i2")), b"\0\0\1\0", size - 1) for size in range(977, 985)]
    assert crowds == [1] * 16


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_the_header_is_read(version):
    np.lib.format.write_array(file := io.BytesIO(), array := np.ones((2, 3), ">f4", order="F"), version)
    file.seek(0)
    assert (read_header(file), file.read()) == (((2, 3), True, array.dtype), array.tobytes("F"))


@pytest.mark.parametrize("shape", [b"(-2, 3)", b"(20, 3 ", b"(ab, 3)"])
def test_a_broken_header_is_called_corrupt(shape):
    np.save(file := io.BytesIO(), np.ones((20, 3)))
    with pytest.raises(ValueError, match="corrupt"):
        read_header(io.BytesIO(file.getvalue().replace(b"(20, 3)", shape)))
