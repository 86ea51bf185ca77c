"""The journal in PostgreSQL, which many machines can share."""

from pullcord.core.errors import UsageError

try:
    import psycopg  # noqa: F401
except ImportError as error:
    raise UsageError("PostgreSQL needs an extra: pip install 'pullcord[postgres]'.") from error
