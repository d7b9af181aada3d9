"""All of a run that outlasts its master."""
