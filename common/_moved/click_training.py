"""Moved to common.clicks."""

from common.clicks.encoder import copy_weights
from common.clicks.order import Order
from common.clicks.penalties import L2_EMBEDDINGS, L2_LAYERS, add_penalty, penalty_rates

__all__ = ["L2_EMBEDDINGS", "L2_LAYERS", "Order", "add_penalty", "copy_weights", "penalty_rates"]
