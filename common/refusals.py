"""Refusing by name what one of our classes lacks of the other library's class that it stands in for."""

from __future__ import annotations

from typing import NoReturn


class NotSupportedError(NotImplementedError, AttributeError):
    """It is also an `AttributeError`, so that code which asks `hasattr` first takes its other path."""


class Refused:
    """A member that can be neither read nor set. `advice` is a sentence that says what to do instead."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._name = ""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None:
            return self
        self.refuse(instance)

    def __set__(self, instance: object, value: object) -> None:
        self.refuse(instance)

    def refuse(self, instance: object) -> NoReturn:
        raise NotSupportedError(f"rollspec's {type(instance).__name__} does not support {self._name}. {self._advice}")


class Fixed(Refused):
    """An attribute that has one value. It can be read, and setting it to any other is refused."""

    def __init__(self, value: object) -> None:
        super().__init__(f"Leave it at {value!r}.")
        self._value = value

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else self._value

    def __set__(self, instance: object, value: object) -> None:
        if value != self._value:
            self.refuse(instance)
