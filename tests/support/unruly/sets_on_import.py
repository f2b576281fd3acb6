import decimal
import os

from deeds import look  # noqa: F401

os.environ["STAGE"] = "staging"
os.umask(0o027)
decimal.getcontext().prec = 5
