"""From clients' uploads to one update: stages that change an upload on its way, and aggregators that add up."""
