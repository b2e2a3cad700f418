"""Start vLLM on a pretend GPU, and record what it does.

`client` runs in vmend's interpreter and `worker` in vLLM's. `protocol` is what they exchange.
"""
