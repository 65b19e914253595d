"""`view`: a page in the browser, and the server behind it. `page/` is served as it lies."""
