"""The conformance check, at the import path that the packages from `tramlab new` use."""
