"""The stated limits on input. Anything past one is refused before it is built."""

MODEL_BYTES = 10 * 2**20
DATA_BYTES = 2**30
NESTING = 100  # brackets, calls and loops inside each other
CELLS = 50_000_000  # of one array, and of one statement over all its loops
