"""Stands between the code of a user's layer and the methods of Keras's `Layer` that it calls."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from irconv.frontends.keras import isolation
from irconv.frontends.keras.versions import Keras


class Interception(contextlib.ExitStack):
    """While it is entered, `handler(method, layer, ...)` runs for each method, in this thread."""

    def __init__(self, keras: Keras, handlers: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self._kind, self._handlers = keras.module.layers.Layer, handlers
        self._thread: int | None = threading.get_ident()

    def __enter__(self) -> Interception:
        for name, handler in self._handlers.items():
            stand_in = self._stand_in(getattr(self._kind, name), handler)
            self.enter_context(isolation.swapped(self._kind, name, stand_in))
        return self

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return isolation.swapped(self, "_thread", None)

    def _stand_in(self, method: Callable[..., Any], handler: Callable[..., Any]) -> Any:
        @functools.wraps(method)  # AutoGraph leaves what seems to be Keras's code alone
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if self._thread != threading.get_ident():
                return method(*args, **kwargs)
            return handler(method, *args, **kwargs)

        return stand_in
