"""From recordings to a dataset on disk, and from that dataset to batches."""
