import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tuneyard.data.text.tokenise import cached_folder
from tuneyard.errors import InputError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_what_a_killed_search_left_is_not_used(tmp_path):
    left = tmp_path / "tuneyard" / "tokens" / "key.partial"
    left.mkdir(parents=True)
    (left / "torn").touch()
    folder = cached_folder("key", lambda new: (new / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]


def test_searches_that_start_together_fill_the_folder_once():
    fills, together = [], threading.Barrier(4)

    def fill(folder):
        fills.append(folder)
        (folder / "tokens").write_bytes(bytes(2**22))

    def search(_):
        together.wait()
        return (cached_folder("key", fill) / "tokens").stat().st_size

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(search, range(4))) == [2**22] * 4
    assert len(fills) == 1


def test_a_cache_that_cannot_be_written_names_the_setting(tmp_path):
    (tmp_path / "tuneyard").touch()
    with pytest.raises(InputError, match="XDG_CACHE_HOME"):
        cached_folder("key", lambda new: None)
