"""Whole layers as CPU kernels, for their usual options on one graph with many scenarios.

Channels lie across lanes, and a scenario's states stay in the cache from the layer's input to its output. The
backward pass computes the forward pass again instead of storing it. The layers' torch code is the definition.
"""
