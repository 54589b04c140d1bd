"""All knowledge of what earlier releases stored. Each module brings one kind of stored data up to date.

A reader calls its `upgrade_*` function once, and the rest of rollspec then meets only today's format.
"""
