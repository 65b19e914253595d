"""`export`: episodes as a LeRobot data set, or as Parquet for `datasets`."""
