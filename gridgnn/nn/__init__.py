"""The two layers, for any PyG graph."""

from gridgnn.nn.active_graph import ActiveGraph
from gridgnn.nn.consensus import ConsensusConv
from gridgnn.nn.fractional import FractionalFilter
from gridgnn.nn.messages import MessageConv
from gridgnn.nn.rational import RationalFractionalConv

__all__ = ["ActiveGraph", "ConsensusConv", "FractionalFilter", "MessageConv", "RationalFractionalConv"]
