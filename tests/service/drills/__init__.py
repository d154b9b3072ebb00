"""Long tests of whole fleets. `make test-drills` runs them."""
