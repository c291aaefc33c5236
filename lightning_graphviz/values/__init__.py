"""Frozen values that hold nothing of torch, and the plain functions on them that every other package shares."""
