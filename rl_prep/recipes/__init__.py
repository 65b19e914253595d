"""Recipes choose rows and compute labels. They use NumPy alone, and never see a pixel or a file."""
