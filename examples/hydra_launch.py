"""Train with your own config folder. In a shell: rollspec train -cd my_conf experiment=low_gravity"""

import sys
from pathlib import Path

from rollspec.cli import main

main(["train", "-cd", str(Path(__file__).with_name("my_conf")), "experiment=low_gravity", *sys.argv[1:]])
