"""Executes runs, each in a new process, on this machine or on a Dask cluster.

session -> runner -> pool -> worker -> supervisor -> child -> timer
"""
