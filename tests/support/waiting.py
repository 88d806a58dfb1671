import time


def eventually(check, seconds=60):
    """The first true value of `check`, for what happens in another process and so has no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value
