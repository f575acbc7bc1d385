"""Intervals, the verdict on an adapter, a judge's agreement with people, and the papers' numbers."""
