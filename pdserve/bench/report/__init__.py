"""Pictures and a page that compare runs."""
