"""How well a logistic model tells its classes apart, and how true its risks are, from totals."""
