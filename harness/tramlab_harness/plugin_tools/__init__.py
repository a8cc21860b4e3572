"""Tools for plugin authors: the package template, the contract and the pytest speed gate."""
