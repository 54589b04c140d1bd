"""One module for each subcommand, named as that is. Each has a `main(argv)`, which `rollspec.cli.main` calls."""
