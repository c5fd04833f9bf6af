"""The host's operating system: its files, its programs, its system calls, and confining a program there."""
