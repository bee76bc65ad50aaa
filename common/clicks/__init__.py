"""Click logs: the roles of their columns, encoding them into a cache, batches, scores and predictions."""

from common._moved import released_names

__all__ = ["encode", "field_names", "load", "row_ids"]
__getattr__ = released_names("clicks", __all__)
