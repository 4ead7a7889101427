"""The search folder on S3, without Ray."""

import os
import signal
import socket
import threading
import time
from contextlib import closing

import pytest
from support.s3 import relay
from support.simulation import checkpoint_names, make_folder, outcome, simulate

from tuneyard.core import s3 as transfer
from tuneyard.core.flags import ReadFlags
from tuneyard.core.manifest import MANIFEST
from tuneyard.core.s3 import S3Error, S3Path, avoid_instance_metadata, local_copy, place
from tuneyard.data.reading import content_hash, read_table
from tuneyard.decisions.records import Started
from tuneyard.errors import InputError
from tuneyard.store import lock as lease
from tuneyard.store.checkpoints import DamagedCheckpoint, UnwritableCheckpoint
from tuneyard.store.folder import SearchFolder, latest, remember

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(bucket):
    return make_folder(place(f"{bucket}/runs/my search"), trials=4)


def fill(path):
    (path / "weights.gz").write_text("not packed")
    (path / "empty").mkdir()


def test_interrupted_search_on_s3_ends_as_on_a_disk_and_can_be_copied_to_one(folder, tmp_path):
    on_disk = make_folder(tmp_path / "s", trials=4)
    simulate(on_disk)
    simulate(folder, reports=3)
    simulate(folder)
    assert outcome(folder) == outcome(on_disk) == outcome(SearchFolder(local_copy(folder.path)))
    assert checkpoint_names(folder) == checkpoint_names(on_disk)
    kept = checkpoint_names(folder)[0]
    assert SearchFolder.find(f"{folder}/checkpoints/{kept}/last/").path == folder.path
    remember(folder)
    assert latest().path == folder.path


def replace_while_read(monkeypatch, file, contents):
    """Each read of the file is overtaken, after its first block, by the next of the contents."""
    copy = transfer.shutil.copyfileobj

    def overtaken(source, target, size):
        if contents:
            target.write(source.read(4))
            file.write_bytes(contents.pop(0))
        copy(source, target, size)

    monkeypatch.setattr(transfer.shutil, "copyfileobj", overtaken)


@pytest.mark.parametrize("newer", [b"same size", b"a much longer one", b"ab"])
@pytest.mark.parametrize("read", [S3Path.read_bytes, lambda file: local_copy(file).read_bytes()])
def test_object_that_is_replaced_while_it_is_read_comes_back_whole(
    bucket, monkeypatch, newer, read
):
    file = place(bucket) / "rows.csv"
    file.write_bytes(b"the first")
    replace_while_read(monkeypatch, file, [newer])
    assert read(file) == newer


def test_object_that_keeps_changing_is_refused(bucket, monkeypatch):
    file = place(bucket) / "rows.csv"
    file.write_bytes(b"the first")
    replace_while_read(monkeypatch, file, [b"version %d" % number for number in range(9)])
    with pytest.raises(InputError, match="rows.csv keeps changing"):
        local_copy(file)


@pytest.fixture
def large(tmp_path):
    """A file that is uploaded in three parts."""
    (tmp_path / "large").write_bytes(os.urandom(21 * 2**20))
    return tmp_path / "large"


@pytest.mark.parametrize("refused", ["?uploads", "partNumber=2"])
def test_upload_that_fails_leaves_the_old_object(bucket, s3_endpoint, monkeypatch, large, refused):
    file = place(bucket) / "rows.csv"
    file.write_bytes(b"old")
    with relay(s3_endpoint, lambda path: 403 if refused in path else None) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        with pytest.raises(S3Error):
            transfer.upload_file(large, file)
        assert file.read_bytes() == b"old"


def test_upload_that_is_interrupted_still_arrives_whole(bucket, s3_endpoint, monkeypatch, large):
    def interrupt(path):
        if "?uploads" in path:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    file, earlier = place(bucket) / "rows.csv", set(threading.enumerate())
    with relay(s3_endpoint, interrupt) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        with pytest.raises(KeyboardInterrupt):
            transfer.upload_file(large, file)
        for thread in set(threading.enumerate()) - earlier:
            if thread.name.startswith("ThreadPoolExecutor"):
                thread.join()
        assert file.read_bytes() == large.read_bytes()


def test_empty_file_is_uploaded(bucket, tmp_path):
    (tmp_path / "empty").touch()
    transfer.upload_file(tmp_path / "empty", place(bucket) / "empty")
    assert (place(bucket) / "empty").read_bytes() == b""


def test_cut_or_missing_segment_is_named(folder):
    simulate(folder, reports=2)
    for number, content, said in [(3, b'{"li', "cut short"), (2, None, "missing")]:
        segment = folder.path / f"journal/00000{number}.jsonl"
        segment.write_bytes(content) if content else segment.remove()
        with pytest.raises(InputError, match=f"{segment} is {said}"):
            folder.read_state()


def test_checkpoint_comes_back_as_written_and_a_changed_one_is_damaged(folder):
    saved = folder.checkpoints.write(0, 1, {"last": fill}, {})
    with folder.checkpoints.open(saved, "last") as copy:
        assert (copy / "weights.gz").read_text() == "not packed" and (copy / "empty").is_dir()
    (folder.checkpoints.folder / "t0-e1/last/weights.gz").write_bytes(b"other")
    with pytest.raises(DamagedCheckpoint), folder.checkpoints.open(saved, "last"):
        pass


def test_checkpoint_that_holds_no_file_is_not_damaged(folder):
    saved = folder.checkpoints.write(0, 1, {"best": lambda path: None}, {})
    with folder.checkpoints.open(saved, "best") as path:
        assert list(path.iterdir()) == []


def test_failed_upload_is_an_error_and_leaves_no_whole_folder(folder, monkeypatch):
    with folder.new_best() as best:
        (best / MANIFEST).write_text("{}")
    upload_file = transfer.upload_file

    def misdirected(source, target):
        upload_file(source, target if target.name == MANIFEST else S3Path("absent-bucket/x"))

    monkeypatch.setattr(transfer, "upload_file", misdirected)
    with pytest.raises(UnwritableCheckpoint, match="no such bucket"):
        folder.checkpoints.write(0, 1, {"last": fill}, {})
    with pytest.raises(S3Error), folder.new_best() as best:
        fill(best)
        (best / MANIFEST).write_text("{}")
    assert not (folder.best / MANIFEST).exists()


def test_new_winner_leaves_nothing_of_the_old_one(folder):
    for name in ("old", "new"):
        with folder.new_best() as best:
            (best / name).mkdir()
            fill(best / name)
    assert [path.name for path in folder.best.iterdir()] == ["new"]


def test_reader_fetches_each_record_once(folder, monkeypatch):
    writer, reader, fetched = folder.journal_writer(), folder.journal_reader(), []
    read_bytes = S3Path.read_bytes
    monkeypatch.setattr(S3Path, "read_bytes", lambda p: [read_bytes(p), fetched.append(p.name)][0])
    for count in (2, 0, 3):
        records = [Started() for _ in range(count)]
        for record in records:
            writer.append(record)
        assert reader.read() == records
    assert sorted(fetched) == [f"00000{number}.jsonl" for number in range(1, 6)]


def test_second_holder_is_refused_while_the_first_beats(folder, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 6)
    with folder.lock():
        assert folder.is_running()
        with pytest.raises(InputError, match="Another process"), SearchFolder(folder.path).lock():
            pass
        assert folder.is_running()
    assert not folder.is_running()


def test_silent_holder_loses_its_lease_and_writes_no_more(folder, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 2)
    monkeypatch.setattr(lease.Lease, "_beat", lambda self, done: None)
    said = []
    with folder.lock(), closing(folder.journal_writer()) as journal:
        journal.append(Started())
        with SearchFolder(folder.path).lock(said.append):
            assert "lease ends within 2 seconds" in said[0]
        with pytest.raises(S3Error, match="took over"):
            journal.append(Started())
    assert len(folder.journal_reader().read()) == 1


def test_holder_that_was_out_of_touch_goes_on_if_nobody_came(folder, monkeypatch):
    with folder.lock(), closing(folder.journal_writer()) as journal:
        monkeypatch.setattr(lease, "_clocks", lambda: (time.time() + 3600, time.monotonic()))
        journal.append(Started())
    assert len(folder.journal_reader().read()) == 1


def test_of_several_that_come_at_once_one_gets_the_folder(folder, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 6)
    outcomes, settled = [], threading.Barrier(3, timeout=60)

    def contend():
        try:
            with SearchFolder(folder.path).lock():
                outcomes.append("held")
                settled.wait()
        except InputError:
            outcomes.append("refused")
            settled.wait()

    threads = [threading.Thread(target=contend) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(outcomes) == ["held", "refused", "refused"]


def test_unusable_output_is_refused_with_the_fix(folder, bucket):
    for output, fix in {
        folder.path: "--resume",
        f"{bucket}/runs": "not empty",
        bucket: "whole bucket",
        "s3://absent-bucket/s": "no bucket",
        "gs://bucket/s": "gs:// is not supported",
    }.items():
        with pytest.raises(InputError, match=fix):
            SearchFolder(place(output)).check_unused()


def test_server_that_does_not_answer_is_named(bucket, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InputError, match="127.0.0.1:.* does not answer"):
            SearchFolder.find(f"{bucket}/s")


def test_secret_in_an_address_is_refused_and_not_repeated(bucket, monkeypatch):
    with pytest.raises(InputError) as in_path:
        place("s3://id:hunter2@bucket/s")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://id:hunter2@127.0.0.1:9")
    with pytest.raises(InputError) as in_endpoint:
        place(f"{bucket}/s").exists()
    assert "hunter2" not in f"{in_path.value}{in_endpoint.value}"


@pytest.mark.parametrize(
    ("given", "disabled"),
    [
        ({"AWS_ACCESS_KEY_ID": "dummy"}, "true"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, "true"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_EC2_METADATA_DISABLED": "false"}, "false"),
        ({}, None),
        ({"AWS_PROFILE": "takes-the-machines-role"}, None),
        ({"AWS_SHARED_CREDENTIALS_FILE": __file__}, None),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": __file__}, None),
    ],
)
def test_instance_metadata_is_off_only_for_keys_or_an_endpoint(given, disabled, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    avoid_instance_metadata()
    assert os.environ.get("AWS_EC2_METADATA_DISABLED") == disabled


def test_data_is_read_from_s3_and_read_again_when_it_changes(bucket, tmp_path):
    address = f"{bucket}/data/rows.csv"
    for text in ("x,y\n1,2\n", "x,y\n3,4\n"):
        place(address).write_bytes(text.encode())
        (tmp_path / "rows.csv").write_text(text)
        assert read_table(address, ReadFlags()).frame.to_csv(index=False) == text
        assert content_hash(address) == content_hash(tmp_path / "rows.csv")
    with pytest.raises(InputError, match='Did you mean "rows.csv"'):
        read_table(f"{bucket}/data/rwos.csv", ReadFlags())
    with pytest.raises(InputError, match="is a folder"):
        read_table(f"{bucket}/data", ReadFlags())
