"""Footage, which is videos or numbered pictures, and the tables of steps that lie beside it.

`inference` drafts path templates from the files' names. `recordings` follows those, or the user's, and lists each
*recording*: the frames and the tables that belong together. `sheets` reads a table, and `joining` puts its rows with
their frames. A table has a step a row, or is a *document*: one object with lists for the steps, and single values.
"""
