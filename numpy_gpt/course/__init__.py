"""The lesson runner and the exercises."""
