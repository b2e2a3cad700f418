"""Runs in vLLM's interpreter. It records facts, and leaves the findings to `vmend.rules`.

Only the layers below vLLM are replaced, so vLLM itself picks its platform, back ends and kernels.
"""
