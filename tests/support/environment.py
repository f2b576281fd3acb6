import os


def inherited():
    """The environment, without whatever the person who runs the tests has set for dagdispatch."""
    return {
        name: value for name, value in os.environ.items() if not name.startswith("DAGDISPATCH_")
    }
