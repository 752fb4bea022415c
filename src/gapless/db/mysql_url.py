"""Reads a mysql:// URL. No message quotes it, since a mistake can put the password anywhere in it."""

import os
import ssl
from typing import Any
from urllib.parse import parse_qsl, unquote, unquote_to_bytes, urlsplit

from gapless.errors import ConfigError

# These are the names that MySQL's own clients use.
_OPTIONS = ("socket", "ssl-mode", "ssl-ca", "ssl-cert", "ssl-key")
_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")


def connection_settings(url: str) -> dict[str, Any]:
    """The driver's keywords for a URL."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise _malformed() from None
    if url.count("@") > min(1, parts.netloc.count("@")) or parts.fragment or not parts.path[1:]:
        raise _malformed()
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if options.keys() - _OPTIONS:
        raise ConfigError("The MySQL URL has an option that is not known.", f"Choose from: {', '.join(_OPTIONS)}.")
    return {
        "host": parts.hostname,
        "port": port or 3306,
        "unix_socket": options.get("socket"),
        "user": unquote(parts.username or ""),
        "password": unquote_to_bytes(parts.password or "") or os.fsencode(os.environ.get("MYSQL_PWD", "")),
        "database": unquote(parts.path[1:]),
        **_tls(options),
    }


def _malformed() -> ConfigError:
    return ConfigError(
        "The MySQL URL is malformed.",
        hint="Write it as mysql://USER:PASSWORD@HOST:PORT/DATABASE, percent-encoding special characters.",
    )


def _tls(options: dict[str, str]) -> dict[str, Any]:
    has_files = any(name in options for name in ("ssl-ca", "ssl-cert", "ssl-key"))
    usual = "VERIFY_CA" if "ssl-ca" in options else "REQUIRED" if has_files else "PREFERRED"
    mode = options.get("ssl-mode", usual).upper()
    if mode not in _MODES:
        raise ConfigError("The MySQL URL's ssl-mode is not known.", f"Choose from: {', '.join(_MODES)}.")
    if mode in ("DISABLED", "PREFERRED"):
        if has_files:
            raise ConfigError(f"The MySQL URL names certificates, which ssl-mode={mode} would not use.")
        return {"ssl_disabled": mode == "DISABLED"}

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "VERIFY_IDENTITY"
    try:
        if mode == "REQUIRED":
            context.verify_mode = ssl.CERT_NONE
        elif "ssl-ca" in options:
            context.load_verify_locations(options["ssl-ca"])
        else:
            context.load_default_certs()
        if "ssl-cert" in options:
            context.load_cert_chain(options["ssl-cert"], options.get("ssl-key"), password="")
    except OSError as error:
        raise ConfigError(f"Cannot read a certificate that the MySQL URL names: {error.strerror}.") from None
    return {"ssl": context}
