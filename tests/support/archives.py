"""Tars, as `home set` and a box's `tar -x` take them."""

import io
import json
import tarfile


def tar_of(files, mode="w"):
    """A value is a file's text, bytes or JSON; or a dict of a TarInfo's fields under the key `entry`."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, dict) and "entry" in content:
                for field, value in content["entry"].items():
                    setattr(entry, field, value)
                content = b""
            data = (
                content
                if isinstance(content, bytes)
                else (content if isinstance(content, str) else json.dumps(content)).encode()
            )
            entry.size, entry.mode = len(data), 0o755 if data.startswith(b"#!") else 0o644
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def link_to(target):
    return {"entry": {"type": tarfile.SYMTYPE, "linkname": target}}
