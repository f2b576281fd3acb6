import os

REGION = os.environ.get("REGION")


def region():
    return REGION
