"""From a request to results: bind names, check, cut blocks, execute and time. It knows no operator by name."""
