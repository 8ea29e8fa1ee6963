"""The file types that can hold samples, and messages for the types that onnxprof cannot read."""

from pathlib import Path

NUMPY, TENSORS = (".npz", ".npy"), (".pb",)
IMAGES = (
    *".jpg .jpeg .jpe .jfif .jif .pjpeg .pjp .jp2 .j2k .jxl .png .apng .bmp .dib .webp".split(),
    *".tif .tiff .gif .ppm .pgm .pbm .pnm .tga .pcx .qoi .avif .heic .heif".split(),
)
SUPPORTED = (*NUMPY, *TENSORS, *IMAGES)
ACCEPTED = "--inputs takes an .npz file, or a folder of .npz, .npy or .pb files or of images."
RECORD = (
    "To record the inputs that your program makes from such data, use onnxprof run -- python "
    "app.py."
)

_ARCHIVE = "compressed or archive"
_SUFFIXES = {
    "CSV": ".csv",
    "TSV": ".tsv",
    "Parquet": ".parquet .pq",
    "Arrow": ".arrow .feather",
    "Excel": ".xlsx .xls",
    "JSON": ".json .jsonl .ndjson",
    "XML": ".xml",
    "text": ".txt .text .md",
    "PDF": ".pdf",
    "WAV": ".wav",
    "audio": ".flac .mp3 .ogg .opus .m4a .aac .aiff",
    "video": ".mp4 .avi .mov .mkv .webm",
    "DICOM": ".dcm",
    "NIfTI": ".nii",
    "HDF5": ".h5 .hdf5",
    "MATLAB": ".mat",
    "PyTorch": ".pt .pth",
    "safetensors": ".safetensors",
    "pickle": ".pkl .pickle .joblib",
    "TFRecord": ".tfrecord .tfrecords",
    _ARCHIVE: ".zip .tar .tgz .gz .bz2 .xz .zst .7z",
}
_TYPES = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def is_supported(path: Path) -> bool:
    return path.suffix.lower() in SUPPORTED


def unsupported_type(path: Path) -> str:
    """Return the name of a well-known file type that onnxprof does not read, or "" otherwise."""
    return _TYPES.get(path.suffix.lower(), "")


def advice(type_name: str) -> str:
    """Return advice on what to do with data of a type that onnxprof does not read."""
    if type_name == _ARCHIVE:
        return f"Unpack such files first. {ACCEPTED}"
    return f"{ACCEPTED} {RECORD}"


def unsupported_file(path: Path) -> str:
    """Return the error message for a file of a type that onnxprof does not read."""
    if not (name := unsupported_type(path)):
        return f"{path} is not in a format that onnxprof reads. {advice(name)}"
    article = "an" if name[0] in "aAEHX" else "a"
    return f"{path} is {article} {name} file, which onnxprof does not read. {advice(name)}"
