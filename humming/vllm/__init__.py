"""vLLM's calls, on top of the library's readers, packing and operators. Only `plugin/` imports vLLM.

SGLang and auto-round use the same schemas, with a few calls of their own.
All three import these names from `humming.schema`, `humming.layer`, `humming.forward` and so on, which pass them on.
"""
