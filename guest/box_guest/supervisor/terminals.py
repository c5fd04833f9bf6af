"""Pseudo-terminals, set up as the SSH client describes its own (RFC 4254, section 8)."""

import fcntl
import os
import struct
import termios
from collections.abc import Sequence

# These are indexes into the list that termios.tcgetattr returns.
_INPUT_FLAGS = 0
_OUTPUT_FLAGS = 1
_LOCAL_FLAGS = 3
_INPUT_SPEED = 4
_OUTPUT_SPEED = 5
_CONTROL_CHARACTERS = 6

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
# Each row holds a field of termios, the SSH opcode of its first flag, and the flags in the order of their opcodes.
_FLAG_RUNS = (
    (_INPUT_FLAGS, 30, "IGNPAR PARMRK INPCK ISTRIP INLCR IGNCR ICRNL IUCLC IXON IXANY IXOFF IMAXBEL IUTF8"),
    (_OUTPUT_FLAGS, 70, "OPOST OLCUC ONLCR OCRNL ONOCR ONLRET"),
    (_LOCAL_FLAGS, 50, "ISIG ICANON XCASE ECHO ECHOE ECHOK ECHONL NOFLSH TOSTOP IEXTEN ECHOCTL ECHOKE PENDIN"),
)
_IUTF8 = 0o40000  # Python's termios lacks it.
_FLAGS = {
    opcode: (field, _IUTF8 if name == "IUTF8" else getattr(termios, name))
    for field, first, names in _FLAG_RUNS
    for opcode, name in enumerate(names.split(), first)
}
_SPEEDS = {128: _INPUT_SPEED, 129: _OUTPUT_SPEED}


def open_terminal(size: Sequence[int], modes: Sequence[Sequence[int]]) -> tuple[int, int]:
    """Opens a pseudo-terminal, and returns its master and slave. `modes` holds pairs of an SSH opcode and a value."""
    master, slave = os.openpty()
    settings = termios.tcgetattr(slave)
    for opcode, value in modes:
        if opcode in _CHARACTERS:
            index = getattr(termios, _CHARACTERS[opcode])
            # SSH disables a character with 255, and Linux with 0.
            settings[_CONTROL_CHARACTERS][index] = bytes([value if value < 255 else 0])
        elif opcode in _FLAGS:
            field, bit = _FLAGS[opcode]
            if value:
                settings[field] |= bit
            else:
                settings[field] &= ~bit
        elif opcode in _SPEEDS:
            settings[_SPEEDS[opcode]] = getattr(termios, f"B{value or 38400}", termios.B38400)
    termios.tcsetattr(slave, termios.TCSANOW, settings)
    resize(master, size)
    return master, slave


def resize(terminal: int, size: Sequence[int]) -> None:
    columns, rows, width, height = (min(number, 0xFFFF) for number in size)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, width, height))


def set_controlling_terminal() -> None:
    """Makes standard input the controlling terminal. The caller must lead a new Unix session."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
