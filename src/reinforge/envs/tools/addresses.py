"""The address of a server that a tool or an environment talks to."""

from urllib.parse import urlsplit

from reinforge.core.errors import UserError


def checked_url(setting: str, url: str, schemes: tuple[str, ...] = ("http", "https")) -> str:
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole:
        raise UserError(f"{setting} is not a URL. Write it as http://localhost:8000/PATH.")
    if "@" in parts.netloc:
        raise UserError(f"{setting} has a password, which the run folder would store. Remove it.")
    return url
