"""Long tests of fleets under load. `make test-drills` runs them."""
