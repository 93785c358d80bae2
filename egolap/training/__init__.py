"""What all training shares: devices, the train state, and weights in transit."""
