"""Footage in video files."""
