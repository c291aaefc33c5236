"""Reads torch into plain values. All use of torch's private API is in `private.py`."""
