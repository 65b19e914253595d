"""Footage, which is a camera's video or its numbered pictures, and the tables of steps that lie beside it.

Row i of an episode goes with frame i, and one frame more is the last state. The data flows like this:

1. `videos/` or `pictures/` finds the episodes, their cameras and their tables, with the help of `file_names`.
2. It reads the tables once. `documents` takes apart those that describe a whole episode, `restarts` finds the episodes
   in those that hold several, `frame_counts` holds the steps against the frames, and `samples` notes the columns.
3. `columns` chooses from the samples what is stored, and makes the layout.
4. `reader` is the base of the readers, which go through the tables again and give their rows as blocks.

A *step table* has a row for each step. A *document* is one JSON object, table row or file of arrays for a whole
episode: its *lists* have an entry for each step, and its *values* hold for all of them. *Keys* are those of a keyboard
or a mouse, and lists of them become multi-hot columns.
"""
