"""Files. `source` and `sink` are the two small interfaces; each format implements them in its own module."""
