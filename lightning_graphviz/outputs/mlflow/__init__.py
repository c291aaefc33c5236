"""Sends captures to MLflow."""
