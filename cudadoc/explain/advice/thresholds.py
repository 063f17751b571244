"""The numbers that causes are judged by. They are choices, and were not fitted to data."""

# A bad value is rare, and so a fault of its samples rather than an encoding, when both of these hold.
FEW_SAMPLES = 0.05  # of all samples
RARE_BESIDE_A_CLASS = 0.25  # its count, as a share of the median valid value's

# In masks, many more samples may hold a stray value, provided that it covers hardly any pixels.
FEW_MASKS = 0.25
STRAY_PIXELS = 0.005

# Two holders are splits of one dataset only if they have this much in common.
SHARED_VALUES = 0.6  # of the other column's distinct values
SHARED_COLUMNS = 0.5  # of the columns of two tables

FILLED = 0.8  # of the values from 0 to the largest occur, where all of them are real classes
DRAWS_PER_CLASS = 3  # with this many values for each class, a missing 0 is 95% sure not to be chance
CHANCE = 0.02  # a batch that is less likely than this was not drawn from a given column
FAR_APART = 4  # ids that reach this many times the size were never meant as row numbers
BYTE_CLASSES = 200  # with more outputs than this, 255 may be a class
FAIR_BATCH = 16  # fewer ids than this say nothing of how large a table must be
FAIR = 0.6  # of the distinct values that a fair sample would hold
REPEATS_OF_A_CLASS = 3  # in one batch, fewer occurrences of a bad value may be typing errors
MAX_CLASSES_FOR_ONE_OUTPUT = 20  # with more values than this, a model of one output is a regression

BORDER_PIXELS = 0.3  # blended values lie along borders, so they cover less than this
BLENDED_VALUES = 4  # distinct ones, where no smooth resize is seen
BRIGHT = 100  # a picture's values that reach this were not scaled down from 255
MIN_MASK_SIDE = 4
MIN_FLAT_MASK = 256  # elements, for a loss that flattens its mask

ROUNDING = 0.01  # a probability that strays less than this is a sum or an added epsilon, and not a logit
ROUNDING_STEPS = 16  # a sum of probabilities ends no more than this many of its type's smallest steps past 1
TINY_TEMPERATURE = 0.01
HIGH_LEARNING_RATE = 0.1
EXACT_IN_FLOAT16 = 2048
MAX_TOKEN_TYPES = 16
MAX_ADDED_TOKENS = 16  # where no tokenizer can be asked
