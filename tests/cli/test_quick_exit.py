from pathlib import Path

import pytest
from support import python, script

COMMAND = """
import atexit, gc, sys
atexit.register(lambda: print("skipped" if gc.get_freeze_count() else "collected"))
from rollspec.cli import main
sys.argv[1:] = ["specs", "left_open:Env"]
main()
"""
ENV = """
import atexit, os
from gymnasium.envs.classic_control import CartPoleEnv as Env
def write():
    descriptor = os.open("log", os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, b"kept")
class Saver:
    def __del__(self):
        write()
"""


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("atexit.register(write)", "skipped"),
        ("log = open('log', 'wb', buffering=0); log.write(b'kept')", "collected"),
        ("saver = Saver()", "collected"),
    ],
)
def test_the_exit_skips_its_collections_only_if_nothing_is_left_to_save(code, expected):
    script(ENV + code, "left_open.py")
    assert python("-c", "import sys; sys.path.append('.'); import left_open" + COMMAND).stdout.split()[-1] == expected
    assert Path("log").read_bytes() == b"kept"
