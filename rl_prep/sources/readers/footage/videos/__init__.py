"""Footage in video files: `pairing` finds the tables, `scan` reads them, and `recordings` makes episodes of them.

A *span* is consecutive rows of a table that belong to one episode. A *recording* is an episode's videos and spans.
"""
