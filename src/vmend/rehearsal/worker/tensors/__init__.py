"""Tensors of any size that use almost no memory.

What vLLM puts on the GPU lives on the CPU. Small tensors are real. Large ones are hollow:
address space that is never touched, with one value that stands for every element. Meta tensors
would not do, since vLLM reads values after loading, and uses the meta device itself.
"""
