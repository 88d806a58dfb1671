from tests.support.rig import empty_log, rig, stored  # noqa: F401
