"""Work that one of pytest-xdist's processes does for all of them."""

import fcntl
import pickle


def once(request, name, make):
    """What `make(folder)` returned, in whichever process asked first. The folder outlives every test."""
    base = request.getfixturevalue("tmp_path_factory").getbasetemp()
    folder = (base.parent if hasattr(request.config, "workerinput") else base) / f"shared-{name}"
    folder.mkdir(exist_ok=True)
    result = folder / "result.pickle"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not result.exists():
            result.write_bytes(pickle.dumps(make(folder)))
        return pickle.loads(result.read_bytes())
