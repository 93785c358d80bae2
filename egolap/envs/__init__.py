"""Running a policy in Gymnasium environments."""
