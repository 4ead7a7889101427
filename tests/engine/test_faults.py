import shutil
from types import SimpleNamespace

import pytest

from tuneyard.engine.faults import is_storage_fault, saving, storage_failure


@pytest.mark.parametrize(("free", "said"), [(0, "disk is full"), (2**40, "28 written")])
def test_any_error_in_a_save_stops_the_search(free, said, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    with pytest.raises(Exception, match="written") as caught, saving(tmp_path):
        raise OSError("60 requested and 28 written")  # NumPy's words, with no errno.
    assert is_storage_fault(caught.value)
    assert said in storage_failure(caught.value)
    assert ("disk is full" in storage_failure(caught.value)) == (free == 0)
