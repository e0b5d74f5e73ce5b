"""Find the weights of a detector, and check that they are the expected ones."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

FOLDER_VARIABLE = "CONSILIENCE_MODELS"

Folder = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Published:
    """A file in its publisher's repository on huggingface.co."""

    repository: str
    path: str
    sha256: str
    revision: str = "main"

    @property
    def name(self) -> str:
        return Path(self.path).name

    @property
    def address(self) -> str:
        return f"https://huggingface.co/{self.repository}/resolve/{self.revision}/{self.path}"


def digest(path: Path) -> str:
    status = path.stat()
    return _digest(path.resolve(), status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=32)
def _digest(path: Path, size: int, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def joint_digest(digests: Iterable[str]) -> str:
    """Return one SHA-256 for several files, from that of each."""
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def models_folder(models: Folder) -> Path | None:
    """Return the folder `models`, or else that in CONSILIENCE_MODELS, if either is given."""
    folder = models or os.environ.get(FOLDER_VARIABLE)
    return Path(folder).expanduser() if folder else None


def find_own(weights: str | os.PathLike[str], models: Folder, fits: Callable[[Path], bool], noun: str) -> Path:
    """Look for a user's own weights in the folder of models, and then at the path as it is given."""
    given = Path(weights).expanduser()
    places = [(models_folder(models) or Path()) / given, given]
    if found := next(filter(fits, places), None):
        return found.absolute()
    raise FileNotFoundError(
        f"There is no {noun} {places[0]}. Put the weights there, or name the folder that holds them with --models, "
        f"models= or {FOLDER_VARIABLE}."
    )


def locate(weights: Published | str | os.PathLike[str], models: Folder) -> Path:
    """Return the path of the weights. A published file is downloaded only if no folder of models is configured."""
    if not isinstance(weights, Published):
        return find_own(weights, models, Path.is_file, "file")
    folder = models_folder(models)
    path = folder / weights.name if folder else _download(weights)
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Download {weights.address} and put it there.")
    if (found_digest := digest(path)) != weights.sha256:
        raise ValueError(
            f"{path} is damaged or another model: its SHA-256 is {found_digest}, not {weights.sha256}. "
            f"Replace it with {weights.address}."
        )
    return path


def _download(weights: Published) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # `locate` verifies the hash of a cached copy, so there is no need to contact the hub.
    if isinstance(cached := try_to_load_from_cache(weights.repository, weights.path, revision=weights.revision), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(weights.repository, weights.path, revision=weights.revision))
    except Exception as error:  # The errors are those of whichever HTTP client this version of the hub's library uses.
        raise FileNotFoundError(
            f"{weights.name} could not be downloaded ({type(error).__name__}). Get {weights.address} "
            f"(SHA-256 {weights.sha256}), put it in a folder under that name, and name the folder with --models, "
            f"models= or {FOLDER_VARIABLE}."
        ) from error
