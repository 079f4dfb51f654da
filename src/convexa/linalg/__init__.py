"""QR, least squares, Krylov methods and their preconditioners."""
