"""Several models, and several versions of each, behind one router."""
