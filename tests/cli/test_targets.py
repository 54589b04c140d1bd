"""What is said of a part of a config that cannot be turned into a function to call."""

import pytest

from rollspec.cli.jobs.targets import partial_from_config

PPO = {"_target_": "rollspec.training.PPO"}


def test_a_file_without_its_package_line_is_told_to_add_it():
    with pytest.raises(ValueError, match="Begin its file with the line: # @package _global_"):
        partial_from_config({"algo": PPO}, "algo")


def test_a_key_that_is_like_no_argument_gets_the_list_of_them():
    with pytest.raises(ValueError, match=r"takes no algo.learning_rate. Its arguments are .* lr, "):
        partial_from_config(PPO | {"learning_rate": 1e-3}, "algo")
