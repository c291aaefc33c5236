"""Models of other packages, trained with and without the callback (docs/real-projects.md)."""
