"""The version of the program, and of the file layout that it writes."""

VERSION = "0.3.0"
FORMAT = 1
