"""`egolap doctor`: checks that a machine, or a cluster, runs egolap rightly."""
