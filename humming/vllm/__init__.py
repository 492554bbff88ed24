"""vLLM's calls, on top of the library's readers, packing and operators. Only `plugin/` imports vLLM.

vLLM imports these names from `humming.schema`, `humming.transform`, `humming.forward` and so on, which pass them on.
"""
