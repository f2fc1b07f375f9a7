"""Chains of elementwise operators as one operator."""
