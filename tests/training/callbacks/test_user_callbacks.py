import pytest

from rollspec.training.callbacks.user_callbacks import UserCallbacks


@pytest.mark.parametrize("hook", ["before_batch", "before_checkpoint", "after_training"])
def test_a_hook_that_is_never_called_is_named(hook):
    callback = type("Mine", (), {hook: lambda *arguments: None})()
    with pytest.warns(UserWarning, match=f"never calls Mine.{hook}. A callback's hooks are before_training"):
        UserCallbacks([callback])
