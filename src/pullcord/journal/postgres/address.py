"""Parses a PostgreSQL URL."""

from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pullcord.core.errors import UsageError
from pullcord.core.passwords import without_passwords

# A dead network is noticed in seconds, and of several hosts the primary is chosen.
_DEFAULTS = {
    "connect_timeout": 3,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "keepalives_count": 3,
    "tcp_user_timeout": 5000,
    "target_session_attrs": "read-write",
}


class Address:
    """A database's connection options, which never change. `str` gives them with no password."""

    def __init__(self, url: str) -> None:
        remedy = "percent-encode any @, /, ? or % in the password"
        try:
            given = {name: str(value) for name, value in conninfo_to_dict(url).items()}
        except (psycopg.Error, UnicodeError) as error:
            given = None  # Its message would quote the URL.
            if "invalid URI query parameter" in str(error):
                remedy = (
                    "it has a parameter that libpq does not know, such as pgbouncer= or schema=. "
                    f"Remove that, or {remedy}"
                )
        if given is None or _holds_part_of_a_password(given):
            raise UsageError(
                f"The journal's URL is not of the form postgresql://user@host:port/name; {remedy}."
            )
        self.options: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "utf8"}
        user = f"{given['user']}@" if "user" in given else ""
        port = f":{given['port']}" if "port" in given else ""
        self._shown = f"postgresql://{user}{given.get('host', '')}{port}/{given.get('dbname', '')}"
        if ":" in user:  # The colon before a password was escaped along with the rest.
            self._shown = without_passwords(self._shown)

    def __str__(self) -> str:
        return self._shown


def _holds_part_of_a_password(given: dict[str, str]) -> bool:
    """An unescaped @ or /, or a wrong separator, makes libpq take it for something else."""
    if any(without_passwords(x) != x for name, x in given.items() if "password" not in name):
        return True
    strays = "@" in given.get("host", "")[1:] or "@" in given.get("dbname", "")
    return strays or bool(given.get("port", "").strip("0123456789,"))
