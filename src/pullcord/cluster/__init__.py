"""Spreading turns over the workers of a cluster, with Temporal."""

import importlib.util

from pullcord.core.errors import UsageError

if importlib.util.find_spec("temporalio") is None:
    raise UsageError("Temporal needs an extra: pip install 'pullcord[cluster]'.")

from pullcord.cluster.temporal import Temporal
from pullcord.cluster.worker import Worker

__all__ = ["Temporal", "Worker"]
