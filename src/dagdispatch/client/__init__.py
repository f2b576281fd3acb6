"""The Python API for submitting, watching and steering runs."""

from dagdispatch.client.client import Client
from dagdispatch.client.handle import RunHandle

__all__ = ["Client", "RunHandle"]
