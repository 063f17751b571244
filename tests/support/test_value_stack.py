"""These need only the standard library, so that any Python can run them: `python -m tests.support.test_value_stack`."""

import random
import sys
import textwrap

from cudadoc.support import value_stack

# Each puts BODY inside something. `opened` notes what `read` must find there.
AROUND = [
    "for _ in opened(iter([1])):\n    BODY\nclosed()",
    "for _ in opened(iter(range(1))):\n    BODY\n    continue\nelse:\n    closed()",
    "for _, (_, _) in opened(enumerate(zip('a', 'b'))):\n    BODY\n    break\nclosed()",
    "with opened(Manager()):\n    BODY\nclosed()",
    "with opened(Manager()) as _, opened(Manager()):\n    BODY\nclosed(); closed()",
    "[look() for _ in ()]\nwhile look():\n    BODY\n    break",
    "if not look():\n    pass\nelse:\n    BODY",
    "try:\n    BODY\nexcept KeyError:\n    pass\nfinally:\n    look()",
    "for _ in ():\n    pass\nelse:\n    BODY",
    "match look():\n    case True:\n        BODY",
]
STATEMENTS = ["look()", "print(end='' if look() else 'x', *[])", "_ = {1: [2, (3, look())]}", "Manager()[look()] = 1"]
SCOPES = ["BODY", "def f(a, b=1):\n    c = lambda: a + b\n    BODY\nf(1)", "def f():\n    yield\n    BODY\nlist(f())"]


class Manager:
    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass

    def __setitem__(self, *_):
        pass


def nested(outer, inner):
    indentation = outer[: outer.index("BODY")].rpartition("\n")[2]
    return outer.replace("BODY", textwrap.indent(inner, indentation).lstrip())


def test_it_finds_the_open_blocks_of_generated_programs():
    choose, expected, looks = random.Random(0), [], []

    def look():
        looks.append(value_stack.read(sys._getframe(1)).blocks == expected)
        return True

    names = {"look": look, "Manager": Manager, "opened": lambda it: expected.append(it) or it, "closed": expected.pop}
    for _ in range(300):
        code = choose.choice(STATEMENTS)
        for outer in [*choose.choices(AROUND, k=choose.randrange(5)), choose.choice(SCOPES)]:
            code = nested(outer, code)
        looks.clear()
        exec(code, dict(names))
        assert looks and all(looks), code


def test_it_gives_the_very_cells_that_closures_share():
    def outer(shared, plain):
        def inner():
            return shared

        return (lambda: value_stack.read(sys._getframe(1)))(), inner

    held, inner = outer(1, 2)
    assert list(held.cells) == ["shared"]
    assert held.cells["shared"] is inner.__closure__[0]


def test_it_never_takes_a_block_that_is_being_left():
    seen = []

    class Looking(Manager):
        def __exit__(self, *_):
            seen.append(value_stack.read(sys._getframe(1)).blocks)

    for _ in (iterator := iter([1])):
        with Looking():
            pass
    assert seen == [[iterator]]


if __name__ == "__main__":
    for test in [each for name, each in globals().items() if name.startswith("test_")]:
        test()
