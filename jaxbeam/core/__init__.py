"""The parts that every search is built from. They need only JAX."""
