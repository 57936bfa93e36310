"""The programs that tfbridge is compared with, and what each of them is asked to do."""
