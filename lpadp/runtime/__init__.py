"""What every method runs on: errors, files, memory, time limits, Ctrl-C, threads, compilation."""
