"""Models of other packages, trained with and without the callback (docs/reference/real-projects.md)."""
