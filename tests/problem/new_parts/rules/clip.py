"""Clipping: the residual is cut off at ±clip. It turns the square loss into Huber's."""

from sgdlimit.problem.options import Number
from sgdlimit.problem.parts import Numbers, Rule
from sgdlimit.simd.elementwise import Value, where

LIMIT = Number(name="clip", meaning="The largest size of the residual.")


def clipped(residual: Value, numbers: Numbers) -> Value:
    below = where(residual > numbers.clip, numbers.clip, residual)
    return where(below < -numbers.clip, -numbers.clip, below)


PART = Rule(options=[LIMIT], residual=clipped)
