"""Each format lists a source's parts and reads them, in the form that `episodes` defines. `registry` has them all."""
