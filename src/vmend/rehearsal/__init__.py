"""Runs in vLLM's interpreter: vLLM starts up on a pretend GPU, and we write down what it does.

The layers below vLLM are faked (`cuda/`, `hollow/`, `headers`, `collectives`), so vLLM itself
picks its platform, back ends and kernels. Nothing here judges; `vmend.diagnosis` does.
"""
