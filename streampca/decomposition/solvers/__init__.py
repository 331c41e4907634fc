"""The scatter, Gram and Krylov solvers, and the choice among them."""
