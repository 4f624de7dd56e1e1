"""From specs to a program. Nothing here reads a file or any data."""
