"""Click logs: the roles of their columns, encoding them into a cache, batches, scores and predictions."""
