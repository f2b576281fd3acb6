import time


def wait_until(condition, timeout=30, what=None):
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"still waiting for {what or condition} after {timeout} s"
        )
        time.sleep(0.01)
    return value
