import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.simulation import make_folder, outcome, simulate

from tuneyard.errors import InputError
from tuneyard.search.records import Started
from tuneyard.search.state import SearchState
from tuneyard.store.journal import JournalReader

pytestmark = pytest.mark.usefixtures("no_flushing")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = make_folder(tmp_path_factory.mktemp("search"), trials=4)
    simulate(folder)
    return folder


def test_journal_cut_at_any_byte_reads_as_an_earlier_state(finished, tmp_path):
    whole = (finished.path / "journal/000001.jsonl").read_bytes()
    records, final = finished.journal_reader().read(), finished.read_state()
    (tmp_path / "000001.jsonl").write_bytes(whole)
    for size in range(len(whole), -1, -1):
        os.truncate(tmp_path / "000001.jsonl", size)
        read = JournalReader(tmp_path).read()
        assert read == records[: whole[:size].count(b"\n")]
        for number, trial in SearchState(final.spec, read).trials.items():
            assert trial.history == final.trials[number].history[: trial.epoch]
            assert trial.ending in (None, final.trials[number].ending)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(share=st.floats(0, 1))
def test_search_resumed_from_a_cut_journal_ends_the_same(finished, tmp_path_factory, share):
    copy = make_folder(tmp_path_factory.mktemp("copy"), trials=4)
    shutil.copytree(finished.path, copy.path, dirs_exist_ok=True)
    segment = copy.path / "journal/000001.jsonl"
    whole = segment.read_bytes()
    segment.write_bytes(whole[: int(share * len(whole))])
    simulate(copy)
    assert outcome(copy) == outcome(finished)


def test_reader_follows_a_growing_journal(tmp_path):
    line = Started().model_dump_json().encode() + b"\n"
    segment, reader = tmp_path / "000001.jsonl", JournalReader(tmp_path)
    segment.write_bytes(line + line[:10])
    assert len(reader.read()) == 1
    assert reader.read() == []
    segment.write_bytes(line * 3)
    assert len(reader.read()) == 2


def test_damage_inside_the_journal_is_reported_and_not_skipped(tmp_path):
    line = Started().model_dump_json().encode() + b"\n"
    (tmp_path / "000001.jsonl").write_bytes(line + b"garbage\n" + line)
    with pytest.raises(InputError, match=f"damaged at byte {len(line)}"):
        JournalReader(tmp_path).read()
