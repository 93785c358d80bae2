"""With this folder on PYTHONPATH and TRITON_INTERPRET=1, vLLM's CUDA wheel runs without a GPU."""


def choose():
    return "interpreted_platform.Interpreted"
