"""One module for each framework. Each imports only what its options need."""
