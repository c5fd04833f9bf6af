"""Pseudo-terminals, set up as the SSH client describes its own (RFC 4254, section 8)."""

import fcntl
import os
import struct
import termios

_CHARACTERS = {
    1: "VINTR",
    2: "VQUIT",
    3: "VERASE",
    4: "VKILL",
    5: "VEOF",
    6: "VEOL",
    7: "VEOL2",
    8: "VSTART",
    9: "VSTOP",
    10: "VSUSP",
    12: "VREPRINT",
    13: "VWERASE",
    14: "VLNEXT",
    18: "VDISCARD",
}
# For each of termios's input, output and local flags: the first opcode, and the names that follow from it.
_FLAG_RUNS = (
    (0, 30, "IGNPAR PARMRK INPCK ISTRIP INLCR IGNCR ICRNL IUCLC IXON IXANY IXOFF IMAXBEL IUTF8"),
    (1, 70, "OPOST OLCUC ONLCR OCRNL ONOCR ONLRET"),
    (3, 50, "ISIG ICANON XCASE ECHO ECHOE ECHOK ECHONL NOFLSH TOSTOP IEXTEN ECHOCTL ECHOKE PENDIN"),
)
_IUTF8 = 0o40000  # Python's termios lacks it.
_FLAGS = {
    opcode: (field, _IUTF8 if name == "IUTF8" else getattr(termios, name))
    for field, first, names in _FLAG_RUNS
    for opcode, name in enumerate(names.split(), first)
}
_SPEEDS = {128: 4, 129: 5}


def open_terminal(size: list[int], modes: list[list[int]]) -> tuple[int, int]:
    ours, theirs = os.openpty()
    settings = termios.tcgetattr(theirs)
    for opcode, value in modes:
        if opcode in _CHARACTERS:
            settings[6][getattr(termios, _CHARACTERS[opcode])] = bytes([value if value < 255 else 0])
        elif opcode in _FLAGS:
            field, bit = _FLAGS[opcode]
            settings[field] = settings[field] | bit if value else settings[field] & ~bit
        elif opcode in _SPEEDS:
            settings[_SPEEDS[opcode]] = getattr(termios, f"B{value or 38400}", termios.B38400)
    termios.tcsetattr(theirs, termios.TCSANOW, settings)
    resize(ours, size)
    return ours, theirs


def resize(terminal: int, size: list[int]) -> None:
    columns, rows, width, height = (min(number, 0xFFFF) for number in size)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, width, height))


def set_controlling_terminal() -> None:
    """Makes standard input the controlling terminal. The caller must lead a new session."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
