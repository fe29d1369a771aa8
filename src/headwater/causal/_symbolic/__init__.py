"""The prover for nonlinear models: exact polynomials over atoms, and an SMT solver."""
