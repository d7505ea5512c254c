"""Keeps the credentials in a URL out of everything that is shown or stored."""

import errno
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

_USER = re.compile(
    r"""
    (?P<scheme>[\w+.-]+)://
    (?P<user>
        # A name and a password, which may hold a bare slash as AWS's do. Digits alone after the colon are a port.
        (?: [^/:?]* : (?!:|\d+[/?]) (?:(?!://)[^@])* @ )?
        # A token, or the rest of a password that holds a bare @.
        (?: (?:(?!://|\?[^/@]*=)[^/])* @ )?
    )
    """,
    re.VERBOSE,
)
_QUERY = re.compile(r"\?[^/].*?(?=::[\w+.-]+://|$)")
# With these, a name before the `@` that has no password is a part of the address, such as Azure's container.
_ADDRESSES_WITH_AT = ("abfs", "abfss", "az", "wasb", "wasbs", "oci", "memory", "file", "local")
# A shorter value, as in `&sp=rw`, is no token, and would be found in ordinary words.
_SHORTEST_TOKEN = 4


def without_credentials(url: str) -> str:
    """A URL, which may be chained, without its users, passwords and queries. A local path stays as it is."""
    start, separator, rest = _without_users(url).partition("://")
    return start + separator + _QUERY.sub("", rest)


def has_query(url: str) -> bool:
    return bool(_queries(url))


def with_credentials_of(given: str, url: str) -> str:
    """`url` with the user and the query of `given`, if both are on one host. No other host is sent a credential."""
    if url != without_credentials(url) or _hosts(url) != _hosts(without_credentials(given)):
        return url
    users = (match[0] if _user(match) else f"{match['scheme']}://" for match in _USER.finditer(given))
    query = _QUERY.search(_without_users(given).rpartition("://")[2])
    return re.sub(r"[\w+.-]+://", lambda match: next(users, match[0]), url) + (query[0] if query else "")


def secrets_in(url: str) -> tuple[str, ...]:
    """The pieces of a URL that no message may repeat, the longest first."""
    found: list[str] = []
    for user in filter(None, map(_user, _USER.finditer(url))):
        name, _, password = user.removesuffix("@").partition(":")
        found += [user, password or name]
    for query in _queries(url):
        values = (pair.split("=", 1)[-1] for pair in query[1:].split("&"))
        found += [query, *(value for value in values if len(value) >= _SHORTEST_TOKEN)]
    return tuple(sorted({*found, *map(unquote, found)} - {""}, key=len, reverse=True))


@contextmanager
def hiding(secrets: tuple[str, ...]) -> Iterator[None]:
    """A file system's error may quote its URL. Such an error is replaced by one without the secrets."""
    try:
        yield
    except Exception as error:
        if not secrets or not any(secret in "".join(traceback.format_exception(error)) for secret in secrets):
            raise
        message = re.sub("|".join(map(re.escape, secrets)), "***", str(error))
        raise _like(error, message) from None


def _like(error: Exception, message: str) -> Exception:
    """An error that the same `except` clauses of this package catch."""
    if isinstance(error, OSError):
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        replacement: OSError = kind(message)
        replacement.errno = error.errno or errno.EIO
        return replacement
    kind = next((kind for kind in (ValueError, ImportError) if isinstance(error, kind)), RuntimeError)
    return kind(message if type(error) is kind else f"{type(error).__name__}: {message}")


def _user(match: re.Match[str]) -> str:
    is_address = match["scheme"] in _ADDRESSES_WITH_AT and ":" not in match["user"]
    return "" if is_address else match["user"]


def _without_users(url: str) -> str:
    return _USER.sub(lambda match: f"{match['scheme']}://" if _user(match) else match[0], url)


def _queries(url: str) -> list[str]:
    return _QUERY.findall(_without_users(url).partition("://")[2])


def _hosts(url: str) -> list[str]:
    return re.findall(r"[\w+.-]+://[^/]*", url)
