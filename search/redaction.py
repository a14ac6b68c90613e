"""Removes the credentials of a URI from everything that is printed or saved."""

import re
from urllib.parse import unquote

# A password may contain unescaped slashes and @, but HOST:PORT/ starts a path.
_USER = re.compile(r"(?:(?<=://)|^(?!\S*://))([^/:\s]+:(?!\d+/)\S*|[^/\s]+)@")
_SECRET_OPTION = re.compile("pass|pwd|secret|token|key", re.IGNORECASE)


def redact_uri(uri: str) -> str:
    """Return the URI without its user, its password and any secret option."""
    path, _, query = _USER.sub("", uri).partition("?")
    options = [o for o in query.split("&") if o and not _SECRET_OPTION.search(o.partition("=")[0])]
    return f"{path}?{'&'.join(options)}" if options else path


def redact_text(text: str, uri: str) -> str:
    """Return `text`, such as a library's error, with each secret of `uri` replaced by ***."""
    options = (option.partition("=") for option in uri.partition("?")[2].split("&"))
    secrets = [value for name, _, value in options if _SECRET_OPTION.search(name)]
    secrets += [user.split(":", 1)[-1] for user in _USER.findall(uri)]
    for secret in filter(None, secrets):
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text
