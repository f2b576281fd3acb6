import os


def inherited():
    """The environment, without whatever the person who runs the tests has set for dagdispatch."""
    return {
        name: value for name, value in os.environ.items() if not name.startswith("DAGDISPATCH_")
    }


def seeds():
    """Those of the slower property tests. DAGDISPATCH_TEST_SEEDS asks for more than one."""
    return range(int(os.environ.get("DAGDISPATCH_TEST_SEEDS", "1")))
