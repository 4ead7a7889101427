from tuneyard.store import trial_files


def test_log_beside_a_large_file_is_still_set_back(tmp_path, monkeypatch):
    monkeypatch.setattr(trial_files, "MOST_BYTES", 100)
    files = trial_files.TrialFiles(tmp_path / "trial_0", tmp_path / "work")
    (log := files.path / "epochs.txt").write_text("1 ")
    (files.path / "cache").write_bytes(bytes(101))
    files.take_snapshot()
    files.write_snapshot(saved := tmp_path / "saved")
    log.write_text("1 2 ")
    files.roll_back(saved, tmp_path / "interrupted")
    assert log.read_text() == "1 " and (files.path / "cache").exists()
    assert [path.name for path in saved.iterdir()] == ["epochs.txt"]
    log.write_text("a user's")
    files.roll_back(saved, tmp_path / "interrupted", theirs={"epochs.txt"})
    assert log.read_text() == "a user's"
