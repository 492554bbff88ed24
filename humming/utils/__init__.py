"""Holds a name that vLLM imports."""
