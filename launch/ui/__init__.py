"""`fedloom ui`: local pages for a folder of runs, a researcher or a site's data officer. Imports no torch."""
