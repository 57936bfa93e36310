"""Reading chosen records of many files: at random, or from windows held in memory."""
