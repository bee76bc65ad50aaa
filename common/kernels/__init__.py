"""Quicker forms of plain torch and numpy operations. Each is tested against the operation that it replaces."""
