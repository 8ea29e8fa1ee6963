"""Every file in a folder of samples is used or named as skipped, or the folder is refused."""

import json
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

from onnxprof.cli import main
from onnxprof.errors import InputError
from onnxprof.inputs.declared import Declared
from onnxprof.inputs.images import Preprocessing
from onnxprof.inputs.user_data import Reader
from onnxprof.report import terminal
from tests import graphs
from tests.decoders import Decoder
from tests.inputs.shortcuts import no_peaks  # noqa: F401
from tests.running import BRIEFLY

IMAGE = Declared("pixels", np.dtype("f4"), ["batch", 3, 4, 4])
IMAGE_FORMATS = {".jpg": "JPEG", ".jfif": "JPEG", ".jpe": "JPEG", ".png": "PNG", ".tga": "TGA"}


def folder_of(names, shape=(1, 3, 4, 4), dtype="f4"):
    """Make `data`, with a sound file of the type that each name has."""
    array = np.ones(shape, dtype)
    for name in names.split():
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in IMAGE_FORMATS:
            Image.new("RGB", (6, 6)).save(path, IMAGE_FORMATS[path.suffix])
        elif path.suffix in (".npy", ".npz"):
            (np.save if path.suffix == ".npy" else np.savez)(path, array)
        elif path.suffix == ".pb":
            onnx.save_tensor(numpy_helper.from_array(array), path)
        elif path.suffix == ".wav":
            with wave.open(str(path), "wb") as sound:
                sound.setparams((1, 2, 8000, 0, "NONE", ""))
                sound.writeframes(bytes(16))
        else:
            path.write_text("1,2\n")
    return Path("data")


def read(path, **options):
    """The samples' names, and the note on skipped files."""
    preparation = Preprocessing((4, 4), (), 2, 1.0, 0.0, 1.0, "a test", [])
    reader = Reader([IMAGE], preparation=lambda: preparation, **options)
    names = [sample.name for sample in reader.read(path)]
    return names, "".join(note for note in reader.notes if note.startswith("Skipped"))


@pytest.mark.parametrize(
    ("used", "skipped"),
    [
        ("a.jpg b.jfif c.jpe d.tga", "labels.npy notes.txt photo.jpg_large"),
        ("a.npy b.npy", "a.wav b.wav README .DS_Store ._a.npy"),
        ("img_1.npy img_2.npy", "label_1.npy label_2.npy output_9.npy"),
        ("input_0.pb", "output_0.pb test_data_0.npz model.onnx"),
        ("a.pb b.pb input_0.pb", "output_0.pb"),
    ],
)
def test_each_file_is_used_or_named(used, skipped):
    names, note = read(folder_of(f"{used} {skipped}"))
    assert names == used.split()
    assert set(note.rstrip(".").split(": ")[-1].replace(";", ",").split(", ")) == {*skipped.split()}


def test_labels_that_are_used_are_not_called_skipped():
    _, note = read(folder_of("img_1.npy label_1.npy output_1.npy"), labels="label")
    assert note.endswith(": output_1.npy.")


def test_many_skipped_files_of_one_type_do_not_hide_another():
    names = " ".join(f"{number}.jpg {number}.txt" for number in range(12))
    _, note = read(folder_of(f"{names} z.mp4 .git/config"))
    assert note.startswith("Skipped 14 files in data")
    assert note.endswith(": 0.txt, 1.txt, 2.txt and 9 more .txt files; .git; z.mp4.")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.jpg b.jpg mean.npy", r"NumPy arrays \(mean.npy\) and images \(a.jpg, b.jpg\)"),
        ("a.npy b.npy input_0.pb", r"NumPy arrays \(a.npy, b.npy\) and ONNX tensors"),
        ("a.png b.png mean.pb", r"ONNX tensors \(mean.pb\) and images"),
        ("1.wav 2.wav 3.wav 4.wav 5.wav mean.npy", r"5 WAV files .* only mean.npy.*onnxprof run"),
    ],
)
def test_a_stray_file_does_not_take_the_place_of_the_samples(names, message):
    with pytest.raises(InputError, match=message):
        read(folder_of(names))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.csv", "is a CSV file"),
        ("a.wav", "is a WAV file"),
        ("a.TXT", "is a text file"),
        ("a.parquet", "is a Parquet file"),
        ("a.h5", "is an HDF5 file"),
        ("a.heic", "is in the HEIC format"),
        ("a.raw", "is not in a format that onnxprof reads"),
    ],
)
def test_data_of_another_type_is_not_called_damaged(name, message):
    folder = folder_of(name)
    with pytest.raises(InputError, match=f"{message}.*onnxprof run"):
        read(folder / name)
    with pytest.raises(InputError, match=f"{name}.*onnxprof run"):
        read(folder)


@pytest.mark.parametrize(
    "names",
    [
        "clutter/1.npy clutter/2.npy target/3.npy",
        "in/a.npy in/b.npy out/c.npy out/d.npy",
        "n/img_1.npy y/img_2.npy",
        "noise/a.npy speech/b.npy",
        "golden_retriever_1.npy poodle_2.npy",
        "clutter/1.npy out/2.npy target/3.npy",
    ],
)
def test_a_class_with_the_name_of_an_output_is_used(names):
    assert [name.split("/")[0] for name in names.split()] == [
        name.split("/")[0] for name in read(folder_of(names), outputs=["speech"])[0]
    ]


@pytest.mark.parametrize(
    "names",
    [
        "clutter/1.npy clutter/2.npy target/1.npy target/2.npy",
        "in/a.npy out/a.npy",
        "n/img_1.npy n/img_2.npy y/img_1.npy",
        "n.npy y.npy",
        "clutter_01.npy target_1.npy",
    ],
)
def test_what_may_be_a_class_or_the_outputs_is_refused(names):
    with pytest.raises(InputError, match=r"could be a sample of a class .* rename it"):
        read(folder_of(names))


@pytest.mark.parametrize(
    ("sample", "answer", "shape", "labels"),
    [
        ("in/1.npy", "out/1.npy", (1, 10), None),
        ("in/1.npy", "out/1.npy", (1, 1, 4, 4), None),
        ("images/1.npy", "target/1.npy", (1, 3, 4, 4), None),
        ("cat_1.npy", "cat_1_mask.npy", (1, 3, 4, 4), None),
        ("noisy/1.npy", "target/1.npy", (1, 3, 4, 4), "target"),
    ],
)
def test_outputs_are_told_from_a_class_by_their_shape_or_the_names(sample, answer, shape, labels):
    folder_of(answer, shape)
    names, note = read(folder_of(sample), labels=labels)
    assert len(names) == 1 and (answer in note) == (not labels)


def test_a_kept_models_files_are_neither_samples_nor_skipped():
    folder = folder_of("1.npz 2.npz model.onnx model.onnx.data weights a.jpg")
    (folder / "onnxprof-counts.json").write_text(json.dumps({"1.npz": 3}))
    names, note = read(folder)
    assert names == ["1.npz", "2.npz"] and note.endswith(": a.jpg.")


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report", "no_peaks")
@pytest.mark.parametrize("generates", [False, True])
def test_skipped_files_are_named_even_where_no_note_fits(generates, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "MAX_LINES", 0)
    model = graphs.save(Decoder(layers=1).whole() if generates else graphs.mlp(), Path("m.onnx"))
    folder = folder_of("a.npy notes.txt", *(((1, 5), "i8") if generates else ((1, 64), "f4")))
    words = [str(model), "--inputs", str(folder), "--provider", "cpu", *BRIEFLY, "--out", "out"]
    assert main(words + ["--generate", "2"] * generates) == 0
    note = "Skipped 1 file in data that onnxprof does not recognize as model inputs: notes.txt."
    assert note in capsys.readouterr().err
    assert note in Path("out/profile.json").read_text()
