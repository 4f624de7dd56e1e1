"""URLs as users give them. Their credentials and queries must reach no output or message."""

import re

from opcli.errors import InputError


def is_url(place: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", place) is not None


def redacted(place: str) -> str:
    """A URL without user, password, query and fragment. Any other text is returned as it is."""
    if not is_url(place):
        return place
    scheme, _, rest = place.partition("://")
    before_query = re.split(r"[?#]", rest)[0]
    if "@" not in before_query and "@" in rest and re.match(r"[^/\[]*:(?!\d+(/|$))", before_query):
        return f"{scheme}://..."  # the ? or # is part of a password
    return f"{scheme}://{before_query.rpartition('@')[2]}"


def has_credentials(place: str) -> bool:
    return redacted(place) != place


def refuse_url(place: str) -> None:
    if is_url(place):
        raise InputError(
            f"{redacted(place)} is a URL, and a local path is needed. Only the shards of a table are read from URLs"
        )
