"""What a job lets out of a site, what a private run may show, and what runs have spent together."""
