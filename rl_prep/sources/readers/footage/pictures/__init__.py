"""Footage in picture files: `names` sorts them into episodes, `pairing` finds their tables, and `tables` reads those.

A *table* may be several files. It is an episode's *own*, is *shared* by episodes, or is *loose* until that is known.
"""
