"""The few system files that the supervisor keeps."""

import os


def read_text(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except FileNotFoundError:
        return ""


def replace_text(path: str, text: str, mode: int = 0o644) -> None:
    with open(f"{path}.new", "w", errors="surrogateescape") as file:
        os.fchmod(file.fileno(), mode)
        file.write(text)
    os.replace(f"{path}.new", path)
