"""The code that runs inside a box. It needs only the standard library, and the daemon hands it over at every boot.

The command line starts often, and imports are slow under emulation. So this file, and the others that every command
loads first, import nothing.
"""
