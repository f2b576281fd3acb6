"""Finding `is None` and `is True` in a function's code, since no object can notice those itself."""

import dis
import gc
import inspect
from bisect import bisect
from collections import Counter
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from dagdispatch.manifest.misuse import Place, is_users

_CONSTANTS = ("LOAD_CONST", "LOAD_COMMON_CONSTANT")


class IdentityTests(NamedTuple):
    of_names: dict[str, int]
    """The line at which each variable is tested."""
    offsets: list[int]
    """The offset of each instruction."""
    of_values: dict[int, int]
    """By an instruction's number: the line at which the value that it takes is tested with `is`."""
    returned: set[int]
    """The instructions that take the only value which the function can return."""


@lru_cache(maxsize=1024)
def identity_tests(code: CodeType) -> IdentityTests:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    of_names, of_values = dict[str, int](), dict[int, int]()
    for at, (before, step, after) in enumerate(zip(steps, steps[1:], steps[2:], strict=False), 1):
        jumps = step.opname.startswith("POP_JUMP") and step.opname.endswith("_NONE")
        if jumps or (step.opname in _CONSTANTS and after.opname == "IS_OP"):
            line = (step.positions and step.positions.lineno) or code.co_firstlineno
            if not step.is_jump_target:
                of_values[at] = line
            if "LOAD_FAST" in before.opname or before.opname == "LOAD_DEREF":
                of_names.setdefault(_names(before)[-1], line)
    stores = {at: _names(each) for at, each in enumerate(steps) if _is_store(each)}
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    times = Counter([*arguments, *(name for names in stores.values() for name in names)])
    only = {
        n: at for at, (n, *_) in stores.items() if times[n] == 1 and not steps[at].is_jump_target
    }
    of_values |= {at: of_names[name] for name, at in only.items() if name in of_names}
    last, *others = [at for at, each in enumerate(steps) if "RETURN_" in each.opname] or [0]
    returned = set() if others or steps[last].is_jump_target else {last}
    if returned and "LOAD_FAST" in steps[last - 1].opname:
        returned.add(only.get(_names(steps[last - 1])[-1], last))
    return IdentityTests(of_names, [each.offset for each in steps], of_values, returned)


@lru_cache(maxsize=1024)
def never_none(code: CodeType) -> set[str]:
    """The arguments that do not default to None. One that does may stand for "no task"."""
    function = next((each for each in gc.get_referrers(code) if type(each) is FunctionType), None)
    arguments = inspect.signature(function, follow_wrapped=False).parameters if function else None
    return {name for name, each in (arguments or {}).items() if each.default is not None}


def _is_store(step: dis.Instruction) -> bool:
    return step.opname.startswith(("STORE_FAST", "STORE_DEREF"))


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may do the work of two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def place_of_test(frame: FrameType | None) -> Place | None:
    """Where the value that the frame is waiting for will be tested, there or by its callers."""
    if not (frame and is_users(frame.f_code.co_filename)):
        return None
    tests = identity_tests(frame.f_code)
    if line := tests.of_values.get(at := bisect(tests.offsets, frame.f_lasti)):
        return Place(frame.f_code.co_filename, line)
    return place_of_test(frame.f_back) if at in tests.returned else None
