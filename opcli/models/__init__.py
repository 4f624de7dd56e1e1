"""What opcli knows of other libraries' models. These modules read settings, and never a tensor."""

CONFIG = "config.json"
