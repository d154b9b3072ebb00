"""Text as the pages show it: listings in highlighted excerpts, and the place of an error in a module."""
