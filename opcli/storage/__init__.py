"""Files. `container`, `source` and `sink` are the interfaces, which each format implements in its own module."""
