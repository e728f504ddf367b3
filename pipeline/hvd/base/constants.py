"""Numbers that decoding and its settings share."""

PAPER_THRESHOLD = 6.0

LONGEST_DRAFT = 256
LARGEST_TREE = 64  # of hvd_tree, with the root
SERVED_DRAFT_TOKENS = 32

CALL_LOG_MARK = "hvd_log"  # the first key of each line, whose value is the format
CALL_LOG_FORMAT = 2
