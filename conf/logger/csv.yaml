# The CSV files in the run folder are always written. This adds no other logger.
{}
