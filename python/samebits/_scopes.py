"""Carries the bindings' scopes into decorated functions, threads and the tasks of thread pools."""

import functools
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any, ParamSpec, TypeVar

from ._errors import BadType

P = ParamSpec("P")
T = TypeVar("T")

_POOL_METHODS = "apply_async map map_async starmap starmap_async imap imap_unordered".split()
_followed: list[tuple[Callable[[], object], Callable[..., Any]]] = []


def decorated(function: Callable[P, T], new_scope: Callable[[], Any]) -> Callable[P, T]:
    """Each call enters a scope of its own, since calls may run in several threads."""
    kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_of_kind(function) for is_of_kind in kinds):
        raise BadType("a generator or coroutine runs after its call; enter the scope inside it")

    @functools.wraps(function)
    def scoped(*arguments: P.args, **keywords: P.kwargs) -> T:
        with new_scope():
            return function(*arguments, **keywords)

    return scoped


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, the method calls `wrapper(method, self, ...)`."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(method, *arguments, **keywords)

    setattr(owner, name, wrapped)


def _start(start: Callable[..., None], thread: Any) -> None:
    for get, run_in in _followed:
        if (scope := get()) is not None:
            thread.run = functools.partial(run_in, scope, thread.run)
    start(thread)


def _submit(submit: Callable[..., Any], pool: Any, /, *rest: Any, **keywords: Any) -> Any:
    # A task has the scope that it was submitted in, and not that in which its worker started.
    task = rest[0] if rest else keywords.pop("func", None)
    for get, run_in in _followed:
        task = functools.partial(run_in, get(), task)
    return submit(pool, task, *rest[1:], **keywords)


@functools.cache
def _wrap_threads() -> None:
    """Python has no hook for this."""
    wrap(threading.Thread, "start", _start)
    wrap(ThreadPoolExecutor, "submit", _submit)
    for name in _POOL_METHODS:
        wrap(ThreadPool, name, _submit)


def follow(get: Callable[[], object], run_in: Callable[..., Any]) -> None:
    """From now on, work is run by `run_in(scope, function, ...)`, in the scope that started it.

    `get` gives that scope, or None outside any.
    """
    if (get, run_in) not in _followed:
        _wrap_threads()
        _followed.append((get, run_in))
