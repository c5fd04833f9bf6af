"""`make fuzz`: atheris on the parsers that hopd has of its own."""
