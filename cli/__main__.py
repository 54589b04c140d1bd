"""Makes `python -m rollspec.cli` the same as the `rollspec` command."""

from . import main

main()
