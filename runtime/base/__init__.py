"""Checks at the door, the memory guard, torch's modes and the container of files."""
