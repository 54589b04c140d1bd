"""Spaces that have broken other collectors, and a generator of nested ones."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

LISTED = {
    "discrete start": spaces.Discrete(3, start=-1),
    "multi start": spaces.MultiDiscrete([3, 4], start=[5, -2]),
    "multi 3 3": spaces.MultiDiscrete([3, 3]),
    "multi 2 3": spaces.MultiDiscrete([2, 3]),
    "multi 2d": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "binary 2d": spaces.MultiBinary([2, 3]),
    "scalar": spaces.Box(-1, 1, ()),
    "half infinite": spaces.Box(np.float32([0, -np.inf, -np.inf, 1]), np.float32([np.inf, -2, np.inf, 2])),
    "float64": spaces.Box(-0.1, 0.1, (2,), np.float64),
    "float16": spaces.Box(-1, 1, (2,), np.float16),
    "uint16": spaces.Box(0, 60000, (2,), np.uint16),
    "blackjack": spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11), spaces.Discrete(2)]),
    "mixed": spaces.Tuple([spaces.Box(0, 1, (3,)), spaces.Discrete(2), spaces.Box(0, 1, (2, 2))]),
    "nested": spaces.Dict([("z", spaces.Dict(b=spaces.Discrete(2))), ("a", spaces.Box(0, 1, (1,)))]),
    "our names": spaces.Dict(
        state=spaces.Discrete(2), action=spaces.Discrete(3), reward=spaces.Box(0, 1), next=spaces.Discrete(2)
    ),
    "text": spaces.Dict(word=spaces.Text(5), n=spaces.Discrete(2)),
}

_shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
_sized = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
_floats = st.builds(
    lambda low, high, shape, dtype: spaces.Box(low, high, shape, dtype),
    st.sampled_from([-np.inf, -2.5, -0.1]),
    st.sampled_from([0.3, 7.0, np.inf]),
    _shapes,
    st.sampled_from([np.float16, np.float32, np.float64]),
)
_integers = st.builds(
    spaces.Box,
    st.integers(0, 3),
    st.integers(4, 100),
    _shapes,
    st.sampled_from([np.uint8, np.uint16, np.int32, np.int64]),
)
_multi = st.builds(
    lambda shape, n, start: spaces.MultiDiscrete(
        n + np.arange(np.prod(shape)).reshape(shape) % 3, start=np.full(shape, start)
    ),
    _sized,
    st.integers(1, 3),
    st.integers(-2, 2),
)
_leaves = st.one_of(
    _floats,
    _integers,
    _multi,
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-5, 5)),
    st.builds(spaces.MultiBinary, _sized | st.integers(1, 3)),
    st.builds(spaces.Text, st.integers(1, 4), charset=st.just("aé=")),
)
_names = st.sampled_from(["b", "a", "action", "done", "next", "x.y", "é"])
nested_spaces = st.recursive(
    _leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(_names, inner, min_size=1, max_size=3).map(lambda items: spaces.Dict(list(items.items())))
    ),
    max_leaves=5,
)
