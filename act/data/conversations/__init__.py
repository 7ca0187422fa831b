"""Reads one conversation, in any of the dialects that agents log, into steps."""
