"""What the trainers share: plain functions that a script calls, one job a file."""

__all__: list[str] = []
