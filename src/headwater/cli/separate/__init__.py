"""`headwater separate`, `apply` and `demo`."""
