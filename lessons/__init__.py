"""The course. Run `numpy-gpt lesson` to list it."""
