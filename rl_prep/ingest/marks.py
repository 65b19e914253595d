"""What a source says about each row, as the bits of one byte."""

OPENS = 1  # the first row of a file of arrays, a group, a record or a recording, or one that offsets point to
STARTS = 2  # a start flag is set
AFTER_GAP = 4  # rows or frames were lost before it
TERMINAL, TRUNCATED, DONE = 8, 16, 32
NO_ACTION = 64
INVALID = 128

ENDED = TERMINAL | TRUNCATED | DONE
