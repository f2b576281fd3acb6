"""Finding `is None` and `is True` in a function's code, since no object can notice those itself."""

import dis
from bisect import bisect
from collections import Counter
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

_CONSTANTS = ("LOAD_CONST", "LOAD_COMMON_CONSTANT")


class IdentityTests(NamedTuple):
    of_names: dict[str, int]
    """The line at which each variable is tested."""
    offsets: list[int]
    """The offset of each instruction."""
    of_values: dict[int, int]
    """By an instruction's number: the line at which the value that it takes is tested with `is`."""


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
    for at, (name, *_) in stores.items():
        if name in of_names and times[name] == 1 and not steps[at].is_jump_target:
            of_values[at] = of_names[name]
    return IdentityTests(of_names, [each.offset for each in steps], of_values)


def _is_store(step: dis.Instruction) -> bool:
    return step.opname.startswith(("STORE_FAST", "STORE_DEREF"))


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may do the work of two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def line_of_test(frame: FrameType) -> int | None:
    """Where the frame will test the value that it is waiting for, if it will."""
    tests = identity_tests(frame.f_code)
    return tests.of_values.get(bisect(tests.offsets, frame.f_lasti))
