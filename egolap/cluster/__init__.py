"""Workers, Ray and the scheduler. It knows nothing of machine learning."""
