import os
import random
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.simulation import make_folder, make_spec, outcome, simulate, simulate_confirm

from tuneyard.decisions.records import Started
from tuneyard.decisions.state import SearchState
from tuneyard.errors import InputError
from tuneyard.store.folder import SearchFolder
from tuneyard.store.journal import JournalReader

pytestmark = pytest.mark.usefixtures("no_flushing")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = make_folder(tmp_path_factory.mktemp("search"), trials=4)
    simulate(folder)
    return folder


@pytest.mark.slow
def test_journal_cut_at_any_byte_reads_as_an_earlier_state(finished, tmp_path):
    whole = (finished.path / "journal/000001.jsonl").read_bytes()
    records, final = finished.journal_reader().read(), finished.read_state()
    (tmp_path / "000001.jsonl").write_bytes(whole)
    for size in range(len(whole), -1, -1):
        os.truncate(tmp_path / "000001.jsonl", size)
        read = JournalReader(tmp_path, make_spec).read()
        assert read == records[: whole[:size].count(b"\n")]
        for number, trial in SearchState(final.spec, read).trials.items():
            assert trial.history == final.trials[number].history[: trial.epoch]
            assert trial.ending in (None, final.trials[number].ending)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(share=st.floats(0, 1))
@pytest.mark.slow
def test_search_resumed_from_a_cut_journal_ends_the_same(finished, tmp_path_factory, share):
    copy = make_folder(tmp_path_factory.mktemp("copy"), trials=4)
    shutil.copytree(finished.path, copy.path, dirs_exist_ok=True)
    segment = copy.path / "journal/000001.jsonl"
    whole = segment.read_bytes()
    segment.write_bytes(whole[: int(share * len(whole))])
    if b"\n" not in segment.read_bytes():
        segment.with_suffix(".run").unlink()  # A run is marked after its first line.
    simulate(copy)
    assert outcome(copy) == outcome(finished)


def test_reader_follows_a_growing_journal(tmp_path):
    line = Started().model_dump_json().encode() + b"\n"
    segment, reader = tmp_path / "000001.jsonl", JournalReader(tmp_path, make_spec)
    segment.write_bytes(line + line[:10])
    assert len(reader.read()) == 1
    assert reader.read() == []
    segment.write_bytes(line * 3)
    assert len(reader.read()) == 2


def test_damage_inside_the_journal_is_reported_and_not_skipped(tmp_path):
    line = Started().model_dump_json().encode() + b"\n"
    (tmp_path / "000001.jsonl").write_bytes(line + b"garbage\n" + line)
    with pytest.raises(InputError, match=f"damaged at byte {len(line)}"):
        JournalReader(tmp_path, make_spec).read()


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Five runs, of which the first was killed in mid-line and the third before its first line."""
    folder = make_folder(tmp_path_factory.mktemp("resumed"), trials=6)
    simulate(folder, reports=6)
    with (folder.path / "journal/000001.jsonl").open("ab") as segment:
        segment.write(b'{"line":')
    simulate(folder, reports=5)
    folder.journal_writer().close()
    simulate(folder, reports=3)
    simulate(folder)
    return folder


def copy_of(folder, path, numbered=True):
    """Unless `numbered`, the journal is as the first release wrote it."""
    shutil.copytree(folder.path, path)
    copy = SearchFolder(path)
    if not numbered:
        for mark in list(path.glob("journal/*.run")):
            mark.unlink()
        for segment in path.glob("journal/*"):
            segment.write_bytes(re.sub(rb'"line":\d+,', b"", segment.read_bytes()))
    return copy


def spoil(segment, rng):
    content = segment.read_bytes()
    lines, how = content.splitlines(keepends=True), rng.choice(["cut", "cut", "thin", "delete"])
    if how == "cut":
        segment.write_bytes(content[: rng.randint(0, len(content))])
    elif how == "thin" and lines:
        del lines[rng.randrange(len(lines))]
        segment.write_bytes(b"".join(lines))
    else:
        segment.unlink()


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.slow
def test_cut_or_thinned_journal_resumes_to_the_unbroken_result_or_is_refused(
    resumed, numbered, tmp_path
):
    unbroken, fates = make_folder(tmp_path / "unbroken", trials=6), set()
    simulate(unbroken)
    for seed in range(60):
        rng, copy = random.Random(seed), copy_of(resumed, tmp_path / str(seed), numbered)
        for segment in rng.sample(sorted(copy.path.glob("journal/*.jsonl")), rng.choice([1, 1, 2])):
            spoil(segment, rng)
        try:
            simulate(copy)
        except InputError as error:
            assert re.search(r"journal/0+\d\.jsonl .* Copy the search folder again", str(error))
            fates.add("refused")
        else:
            assert outcome(copy) == outcome(unbroken), seed
            fates.add("resumed")
    assert fates == {"refused", "resumed"}


@pytest.mark.parametrize("numbered", [True, False])
def test_lines_torn_by_kills_are_harmless(resumed, numbered, tmp_path):
    copy = copy_of(resumed, tmp_path / "copy", numbered)
    simulate(copy)
    assert outcome(copy) == outcome(resumed)


@pytest.mark.parametrize(
    ("number", "size", "numbered", "said"),
    [
        (1, 900, True, "000001.jsonl is cut short"),
        (1, 900, False, "000001.jsonl is cut short"),
        (4, 0, True, "000004.jsonl is cut short"),
        (5, 10, True, "000005.jsonl is cut short"),
        (1, None, True, "000001.jsonl is missing"),
        (2, None, False, "000002.jsonl is missing"),
        (5, None, True, "000005.jsonl is missing"),
    ],
)
def test_lost_segment_is_named_and_the_advice_works(
    resumed, tmp_path, number, size, numbered, said
):
    copy = copy_of(resumed, tmp_path / "copy", numbered)
    segment = copy.path / f"journal/{number:06d}.jsonl"
    segment.unlink() if size is None else os.truncate(segment, size)
    with pytest.raises(InputError, match=said) as refusal:
        copy.read_state()
    first = re.search(r"from number (\d+) on", str(refusal.value))[1]
    for file in list(segment.parent.iterdir()):
        if file.stem >= first:
            file.unlink()
    simulate(copy)
    assert outcome(copy) == outcome(resumed)


def test_numbering_counts_the_first_releases_lines(resumed, tmp_path):
    copy = copy_of(resumed, tmp_path / "copy", numbered=False)
    simulate(copy)
    segment = copy.path / "journal/000005.jsonl"
    segment.write_bytes(segment.read_bytes()[:-1])  # No later record needs this `ended` line.
    with pytest.raises(InputError, match="000005.jsonl is cut short"):
        copy.read_state()


def test_whole_unnumbered_journal_is_never_refused(tmp_path):
    def score(task, epoch):
        if task.trial.number == 2 and epoch == 2:
            raise ValueError("it fails")
        return None if task.trial.number == 4 else task.trial.config["x"] + 1 / epoch

    folder = make_folder(tmp_path / "s", trials=8)
    for reports in (7, 0, 9):
        simulate(folder, score, reports, workers=3)
        shutil.rmtree(folder.checkpoints.folder)  # The trials are rewound.
    simulate(folder, score, workers=2)
    folder.write_spec(make_spec(trials=10, stop=12))
    simulate(folder, score, workers=3)
    simulate_confirm(folder, score, reports=4, workers=2)
    simulate_confirm(folder, score)
    records = folder.journal_reader().read()
    assert {"rewound", "confirmed"} <= {record.type for record in records}
    assert copy_of(folder, tmp_path / "copy", numbered=False).journal_reader().read() == records


def test_search_that_has_checkpoints_and_no_journal_is_refused(resumed, tmp_path):
    copy = copy_of(resumed, tmp_path / "copy")
    shutil.rmtree(copy.path / "journal")
    with pytest.raises(InputError, match="journal is missing. Copy the search folder again"):
        copy.read_state()
