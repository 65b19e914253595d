"""zarr arrays, read through the zarr library with missing chunks and unsafe codecs refused."""
