"""`edit`: which rows stay, which columns are made, and the store that says so."""
