"""The saved work of tasks: its format, its sealed files, and reading it back."""
