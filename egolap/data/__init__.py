"""From recordings to a training set on disk, and from that set to batches."""
