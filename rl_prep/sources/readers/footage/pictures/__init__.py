"""Footage in numbered picture files."""
