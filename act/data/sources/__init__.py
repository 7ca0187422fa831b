"""Reads what users bring: files, folders, archives and Hub data sets."""
