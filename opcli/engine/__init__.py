"""From a request and its inputs to results. Each stage hands the next a value that it never changes again."""
