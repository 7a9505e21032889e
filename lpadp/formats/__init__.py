"""Readers and writers: instance files, tables, arrays, graphs and environments."""
