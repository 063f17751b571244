"""What the words in a name suggest."""

import re


def words(pattern: str) -> re.Pattern[str]:
    """Matches these alternatives as whole words of a name, so that `pos` is in `pos_emb` and not in `compose`."""
    return re.compile(rf"(?i)(?<![a-z])({pattern})(?![a-z])")


LABELS = words("y|yb|ys|labels?|lbls?|targets?|class|classes|masks?|tags?|gt|seg")
PLACEHOLDER = words("image|img|picture|video|audio|slot|placeholder")
POSITIONS = words(r"pos|posn|posemb\w*|position\w*|wpe|pe|rope|rotary|cos|sin|freqs")
SEGMENTS = re.compile(r"(?i)token_?type|(?<![a-z])(seg|segment)(?![a-z])")
_SPLITS = words("train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval|tr|te|va|trn|tst")


def without_split(code: str) -> str:
    """Blanks out the name of a split, so that `y_train` and `y_test` give the same text."""
    return _SPLITS.sub("#", code)
