"""What runs inside a box. It needs only the standard library, and the daemon hands it over at every boot.

The command line starts often and under emulation, so this file and those it starts with import nothing.
"""
