import errno
import shutil
from pathlib import Path

import pytest

from onnxprof.errors import InputError
from onnxprof.report.folder import Folder, saved_files
from onnxprof.results.recording import CompareRecording, ProfileRecording

RESULT = '{"format_version":1}'


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_text() for p in folder.rglob("*.*")}


def test_an_earlier_result_and_other_files_are_kept(tmp_path):
    for name, text in {"profile.json": RESULT, "cases.csv": "old", "notes.txt": "mine"}.items():
        (tmp_path / name).write_text(text)
    Folder(tmp_path, "").write("cases.csv", "new")
    assert contents(tmp_path) == {
        "cases.csv": "new",
        "notes.txt": "mine",
        "earlier/cases.csv": "old",
        "earlier/profile.json": RESULT,
    }


def test_a_users_file_with_a_results_name_is_refused(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"already holds report\.html"):
        Folder(tmp_path, "")


def test_runs_that_start_together_get_their_own_folders():
    first, second = Folder(None, "model"), Folder(None, "model")
    second.path = first.path
    assert first.write("cases.csv", "1") != second.write("cases.csv", "2")


def test_a_full_disk_leaves_the_saved_file_whole(tmp_path, monkeypatch):
    folder = Folder(tmp_path, "")
    folder.write("profile.json", RESULT)

    def fill_up(path, data):
        path.write_text("{")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match="No space"):
        folder.write("profile.json", "more")
    folder.release()
    assert contents(tmp_path) == {"profile.json": RESULT}


def test_a_full_disk_stops_the_copy_of_a_folder_with_no_file_half_written(monkeypatch):
    Path("kept/model").mkdir(parents=True)
    for name in "123":
        Path(f"kept/model/{name}.npz").write_text("whole")

    def fill_up(source, target, **options):
        Path(target).write_text("whole" if Path(source).stem == "1" else "wh")
        if Path(source).stem != "1":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fill_up)
    folder = Folder(Path("out"), "")
    with pytest.raises(OSError, match="No space") as raised:
        folder.write("kept", Path("kept"))
    folder.release()
    assert (raised.value.errno, raised.value.strerror) == (errno.ENOSPC, "No space left on device")
    assert contents(Path("out")) == {"kept/model/1.npz": "whole"}


def test_only_a_kind_that_writes_audio_takes_it_along_from_its_folder(tmp_path):
    (tmp_path / "before.wav").write_text("")
    assert saved_files(CompareRecording(), tmp_path) == [tmp_path / "before.wav"]
    assert saved_files(ProfileRecording(), tmp_path) == []
