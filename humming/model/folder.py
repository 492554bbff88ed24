"""Replaces the model in a folder all at once, or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from humming.checkpoint.reader import SIDE_FILES

# What an earlier model leaves, and a reader would mix up with the new one. Other files stay.
OLD_MODEL_FILES = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "generation_config.json"),
    *SIDE_FILES,
)
CHAT_TEMPLATES = "additional_chat_templates"  # the one subfolder that belongs to a model


@contextmanager
def replacing(folder: Path, stale: Sequence[str] = ()) -> Iterator[Path]:
    """Gives an empty folder to write to. Its files go to `folder` only if the block ends without an error.

    The earlier model's files then leave, with those that match the globs in `stale`.
    """
    folder = folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; expected a folder, or a name for a new one")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Renaming needs one file system. Beside the folder, even a killed process leaves nothing in it.
    inside = folder.is_dir() and (os.path.ismount(folder) or not os.access(folder.parent, os.W_OK))
    work = (folder if inside else folder.parent) / f".humming-save-{uuid.uuid4().hex[:12]}"
    new, old = work / "new", work / "old"
    try:
        new.mkdir(parents=True)
        yield new
        for path in filter(Path.is_file, new.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if folder.exists():
            _exchange(folder, new, old, (*OLD_MODEL_FILES, *stale))
        else:
            new.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        if not any(old.glob("*")):  # files that could not be put back are kept
            shutil.rmtree(work, ignore_errors=True)


def _exchange(folder: Path, new: Path, old: Path, patterns: Sequence[str]) -> None:
    """config.json leaves first and arrives last, so that a mixture of two models can never be opened."""
    arriving = sorted((path.name for path in new.iterdir()), key=lambda name: name == "config.json")
    stale = [path.name for pattern in patterns for path in folder.glob(pattern)]
    leaving = [name for name in dict.fromkeys([*reversed(arriving), *stale]) if os.path.lexists(folder / name)]
    if blocked := [name for name in leaving if name != CHAT_TEMPLATES and (folder / name).is_dir()]:
        raise IsADirectoryError(f"{folder / blocked[0]} is a folder, but the model needs a file of that name")
    old.mkdir()
    moves = [(folder / name, old / name) for name in leaving] + [(new / name, folder / name) for name in arriving]
    try:
        for source, target in moves:
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.rename(source)
        raise
