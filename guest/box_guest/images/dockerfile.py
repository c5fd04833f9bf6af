"""Rewrites a Dockerfile where buildah would read it differently from Docker, and refuses what buildah would ignore."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from box_guest.protocol.failure import CommandError

SCRIPTS_IN_A_STEP = "/run/hopd-scripts"
"""The folder in which each step of a build sees the heredocs that start with `#!`."""
_MAX_SIZE = 4 * 1024 * 1024
_DIRECTIVE = re.compile(r"[ \t]*#[ \t]*(syntax|escape|check)[ \t]*=(.*)", re.IGNORECASE)
_DOCKERS_OWN_SYNTAX = re.compile(r"([\w.:/-]+/)?docker/dockerfile(-upstream)?([:@].*)?")
_HEAD = re.compile(r"\s*((?:ONBUILD\s+)?(RUN|COPY|ADD))\s+", re.IGNORECASE)
_WORD = re.compile(r"""(?:[^\s"'\\]|\\.|"(?:[^"\\]|\\.)*+"?|'[^']*+'?)++""")
_FLAG = re.compile(rf"(--{_WORD.pattern})\s*")
_HEREDOC = re.compile(r"\d*<<(-?)([^<]+)")
_GIT_SOURCE = re.compile(r"""://[^\s"]+\.git[#\s"]""")
_DEFAULT_FLAGS = ("--security=sandbox", "--keep-git-dir=false")
"""Flags that ask for what happens anyway, and that buildah would refuse."""
_UNSUPPORTED_FLAGS = {
    "--network=none": "a step always has the builder's network; remove the flag",
    "--security": "a step gets no more privilege than the builder has; remove the flag",
    "--device": "a step has only the builder's devices; remove the flag",
    "--keep-git-dir": "use RUN git clone",
    "--unpack": "use COPY to keep an archive whole, or RUN tar to unpack one",
}


@dataclass
class _Instruction:
    """A RUN, COPY or ADD."""

    head: str
    """Its keyword as written, with any ONBUILD before that."""
    keyword: str
    flags: list[str]
    arguments: str


def adapt(path: str, scripts: str) -> str:
    """Returns the text to give to buildah for a Dockerfile. Each instruction stays on the line where it was.

    Heredocs that start with `#!` are written to the folder `scripts`, which steps must see at SCRIPTS_IN_A_STEP.
    """
    with open(path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        text = file.read(_MAX_SIZE + 1)
    if len(text) > _MAX_SIZE:
        raise CommandError(f"{path} is over 4 MiB", "move its long heredocs to files")
    lines = text.split("\n")
    directives = _directives(lines)
    syntax = directives.get("syntax")
    if syntax and not _DOCKERS_OWN_SYNTAX.fullmatch(syntax):
        raise CommandError(f"{path}: syntax={syntax[:80]} is not supported", "use docker/dockerfile:1")
    remaining = iter(lines)
    adapted: list[str] = []
    for first in remaining:
        written, joined = _with_continuations(first, remaining, directives.get("escape", "\\"))
        instruction = _parse(joined)
        if instruction is None:
            adapted += written
            continue
        heredoc_lines, heredocs = _read_heredocs(instruction.arguments, remaining)
        flags = _adapted_flags(instruction, f"{path}, line {len(adapted) + 1}")
        arguments = instruction.arguments
        if _is_script(instruction, heredocs):
            arguments = _write_script(heredocs[0], scripts)
            written += heredoc_lines
            heredoc_lines = []
        if (flags, arguments) != (instruction.flags, instruction.arguments):
            padding = [""] * (len(written) - 1)
            adapted += [" ".join([instruction.head, *flags, arguments]), *heredoc_lines, *padding]
        else:
            adapted += written + heredoc_lines
    return "\n".join(adapted)


def _directives(lines: list[str]) -> dict[str, str]:
    directives = {}
    for line in lines:
        match = _DIRECTIVE.fullmatch(line)
        if not match:
            break
        directives[match[1].lower()] = match[2].strip()
    return directives


def _with_continuations(first: str, remaining: Iterator[str], escape: str) -> tuple[list[str], str]:
    """Reads the rest of the instruction that starts at `first`. Returns its lines as written, and joined into one."""
    written = [first]
    if _is_blank_or_comment(first):
        return written, ""
    parts = [first.rstrip()]
    while escape and parts[-1].endswith(escape):
        parts[-1] = parts[-1].removesuffix(escape)
        parts.append("")
        for line in remaining:
            written.append(line)
            if not _is_blank_or_comment(line):
                parts[-1] = line.rstrip()
                break
    return written, "".join(parts)


def _is_blank_or_comment(line: str) -> bool:
    return line.strip()[:1] in ("", "#")


def _parse(line: str) -> _Instruction | None:
    """Returns the parts of a RUN, COPY or ADD, or None for any other instruction."""
    head = _HEAD.match(line)
    if not head:
        return None
    flags = []
    position = head.end()
    while flag := _FLAG.match(line, position):
        flags.append(flag[1])
        position = flag.end()
    return _Instruction(head[1], head[2].upper(), flags, line[position:].strip())


def _read_heredocs(arguments: str, remaining: Iterator[str]) -> tuple[list[str], list[str]]:
    """Reads the heredocs that an instruction's arguments open. Returns their lines as written, and the text of each."""
    written = []
    texts = []
    for word in _WORD.findall(arguments):
        opening = _HEREDOC.fullmatch(word)
        if not opening:
            continue
        delimiter = re.sub(r"""["'\\]""", "", opening[2])
        body = []
        for line in remaining:
            written.append(line)
            content = line.removesuffix("\r")
            if opening[1]:
                content = content.lstrip("\t")
            if content == delimiter:
                break
            body.append(f"{content}\n")
        else:
            raise CommandError(f"the Dockerfile's heredoc {word[:40]} has no end", f"add the line {delimiter[:40]}")
        texts.append("".join(body))
    return written, texts


def _is_script(instruction: _Instruction, heredocs: list[str]) -> bool:
    """Returns whether the instruction only runs a heredoc that names its own interpreter."""
    if instruction.keyword != "RUN" or len(heredocs) != 1 or len(instruction.arguments.split()) != 1:
        return False
    return heredocs[0].startswith("#!")


def _write_script(text: str, scripts: str) -> str:
    """Saves a script, and returns its path in a step. buildah would mount it under /dev, where a step cannot see it.

    The file is named by its content, so that a changed script does not get the cached layer of the old one.
    """
    content = text.encode(errors="surrogateescape")
    name = hashlib.sha256(content).hexdigest()
    with open(f"{scripts}/{name}", "wb") as file:
        file.write(content)
    os.chmod(f"{scripts}/{name}", 0o755)
    return f"{SCRIPTS_IN_A_STEP}/{name}"


def _adapted_flags(instruction: _Instruction, place: str) -> list[str]:
    """Returns the flags that make buildah do what Docker would. Raises CommandError if there are no such flags."""
    flags = []
    for flag in instruction.flags:
        plain = re.sub("[\"']", "", flag)
        name, _, value = plain.partition("=")
        if plain in _DEFAULT_FLAGS:
            continue
        hint = _UNSUPPORTED_FLAGS.get(plain) or _UNSUPPORTED_FLAGS.get(name)
        if name == "--chmod" and not re.fullmatch(r"[0-7]+|.*\$.*", value):
            hint = "write the mode in octal, such as 755"
        if hint:
            raise CommandError(f"{place}: {instruction.keyword} {plain[:80]} is not supported", hint)
        if name == "--mount":
            flags += _adapted_mount(flag, value, place)
        elif name == "--exclude" and not {"--parents", "--parents=true"} & set(instruction.flags):
            flags += _adapted_exclusion(value, instruction.arguments)
        else:
            flags.append(flag)
    if instruction.keyword == "ADD" and _GIT_SOURCE.search(instruction.arguments):
        flags.append("--exclude=.git")
    return flags


def _adapted_mount(flag: str, value: str, place: str) -> list[str]:
    options = dict(option.partition("=")[::2] for option in value.split(","))
    kind = options.get("type")
    if kind in ("secret", "ssh"):
        if options.get("required", "false") != "false":
            raise CommandError(
                f"{place}: RUN --mount=type={kind},required is not supported",
                "a build is given no secrets; bind one to its host with secret set --host",
            )
        return []  # Docker too leaves out a secret or an agent that it was not given.
    if kind == "tmpfs" and "size" in options:
        raise CommandError(f"{place}: RUN --mount=type=tmpfs,size is not supported", "remove the size")
    # buildah makes a cache's folder under its own umask, so that only the owner can write there.
    if kind == "cache" and re.fullmatch(r"[0-7]*([2367][0-7]|[2367])", options.get("mode", "")):
        problem = f"{place}: RUN --mount=type=cache,mode={options['mode']} is not supported"
        raise CommandError(problem, "name the step's user with uid= instead")
    # Both modes promise a cache that no other step is using.
    return [flag.replace("sharing=private", "sharing=locked")]


def _adapted_exclusion(pattern: str, arguments: str) -> list[str]:
    """Returns an --exclude for each source. Docker matches a pattern from the source, and buildah from the context."""
    try:
        words = [str(word) for word in json.loads(arguments)]
    except (ValueError, TypeError, RecursionError):
        words = arguments.split()
    negation = "!" if pattern.startswith("!") else ""
    folders = []
    for source in words[:-1]:
        if "://" in source or source.startswith("git@"):
            folders.append("")
            continue
        folders.append(source)
        if re.search(r"[*?\[]", os.path.basename(source)):
            folders.append(os.path.dirname(source))
    paths = (os.path.normpath(f"{folder}/{pattern.removeprefix('!')}").lstrip("/") for folder in folders)
    return [f'--exclude="{negation}{path}"' for path in dict.fromkeys(paths)]
