"""Two steps of resizing that Numba cannot vectorize by itself, in LLVM's portable vectors. They trust addresses."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLOCK, LANES = 16, 32

_BYTE, _WORD, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
# Eight sums fill 256 bits. Wider multiplies make some CPUs lower their clock, which costs decoding more than it gains.
_SUMS, _LEVELS = ir.VectorType(_WORD, 8), ir.VectorType(_BYTE, 8)


def _at(builder: Any, kind: Any, address: Any, *steps: tuple[Any, Any]) -> Any:
    """A pointer to `address`, moved by each (count, stride)."""
    for count, stride in steps:
        address = builder.add(address, builder.mul(count, stride))
    return builder.inttoptr(address, kind.as_pointer())


def _picked(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_WORD, len(lanes)), list(lanes)))


def _everywhere(builder: Any, word: Any) -> Any:
    vector = builder.insert_element(_SUMS(None), word, _WORD(0))
    return _picked(builder, vector, vector, [0] * _SUMS.count)


def _zipped(builder: Any, first: Any, second: Any, start: int) -> Any:
    """In each block, the bytes of both in turn, from `start` on."""
    places = (block + start + place for block in (0, BLOCK) for place in range(BLOCK // 2))
    return _picked(builder, first, second, [side + place for place in places for side in (0, LANES)])


@intrinsic
def transpose(typing: Any, source: Any, line: Any, gap: Any, target: Any, target_line: Any, target_gap: Any) -> Any:
    """Two blocks of 16x16 bytes. On each side, lines are `line` bytes apart, and the blocks `gap`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def halves(number: int, address: Any, line: Any, gap: Any) -> list[Any]:
            kind = ir.VectorType(_BYTE, BLOCK)
            return [_at(builder, kind, address, (_LONG(number), line), (_LONG(half), gap)) for half in (0, 1)]

        loaded = ([builder.load(half, align=1) for half in halves(number, *arguments[:3])] for number in range(BLOCK))
        lines = [_picked(builder, first, second, range(LANES)) for first, second in loaded]
        for _ in range(4):  # zipping each line with the one 8 below, four times over, transposes
            lines = [_zipped(builder, lines[at], lines[at + 8], start) for at in range(8) for start in (0, 8)]
        for number, both in enumerate(lines):
            for start, half in zip((0, BLOCK), halves(number, *arguments[3:]), strict=True):
                builder.store(_picked(builder, both, both, range(start, start + BLOCK)), half, align=1)

    return types.void(*[types.int64] * 6), emit


@intrinsic
def blend(typing: Any, source: Any, line: Any, weights: Any, count: Any, bits: Any, target: Any) -> Any:
    """32 bytes: the sum of `count` lines, each times its int16 weight, which has `bits` bits after the point."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, line, weights, count, bits, target = arguments
        bits, starts = builder.trunc(bits, _WORD), [(_LONG(start), _LONG(1)) for start in range(0, LANES, _SUMS.count)]
        half, white = builder.lshr(builder.shl(_WORD(1), bits), _WORD(1)), _everywhere(builder, _WORD(255))
        parts = [(start, cgutils.alloca_once_value(builder, _everywhere(builder, half))) for start in starts]
        with cgutils.for_range(builder, count) as loop:
            weight = builder.load(_at(builder, ir.IntType(16), weights, (loop.index, _LONG(2))))
            factors = _everywhere(builder, builder.sext(weight, _WORD))
            for start, sums in parts:
                levels = builder.load(_at(builder, _LEVELS, source, (loop.index, line), start), align=1)
                builder.store(builder.add(builder.load(sums), builder.mul(builder.zext(levels, _SUMS), factors)), sums)
        for start, sums in parts:
            result = builder.lshr(builder.load(sums), _everywhere(builder, bits))
            result = builder.select(builder.icmp_signed("<", result, white), result, white)
            builder.store(builder.trunc(result, _LEVELS), _at(builder, _LEVELS, target, start), align=1)

    return types.void(*[types.int64] * 6), emit
