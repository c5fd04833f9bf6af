"""Reads and replaces the few system files that the supervisor maintains."""

import os


def read_text(path: str) -> str:
    """Returns the file's text, or "" if the file does not exist."""
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except FileNotFoundError:
        return ""


def replace_text(path: str, text: str, mode: int = 0o644) -> None:
    """Writes the text to a new file and renames that to `path`, so that no reader sees a partial file."""
    with open(f"{path}.new", "w", errors="surrogateescape") as file:
        os.fchmod(file.fileno(), mode)
        file.write(text)
    os.replace(f"{path}.new", path)
