"""An exception as styled lines. Text is only ever appended, never parsed as markup."""

import contextlib
import linecache
import re
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

from rich.syntax import Syntax
from rich.text import Text

from .._frames.chain import Chain, Raised, extract
from .._frames.entries import Entry, Frame, Hidden, Repeat, fold, frames, is_users, span
from .._report.errors import CheckError, unwrap
from .._report.report import headline
from .._values.text import one_line, plural, printable
from .layers import failing_layer
from .names import source
from .options import Options
from .report import report_lines
from .variables import local_lines, shapes

T = TypeVar("T")

_INNERMOST = 3  # the user frames that get shapes, and source context
_BEFORE, _AFTER = 2, 1  # lines of context
_ALIGNED = 48  # a longer location does not push the other frames' source to the right
_LINKS = {
    "cause": "The exception above caused the one below.",
    "context": "While the exception above was being handled, the one below was raised.",
}


def exception_lines(exc: BaseException, options: Options) -> list[Text]:
    """Everything there is to say about `exc`, a line at a time."""
    return list(_chain(extract(exc, unwrap), options))


def _chain(chain: Chain, options: Options) -> Iterator[Text]:
    for raised in chain:
        if raised.link:
            yield from (Text(), Text(_LINKS[raised.link], "italic"), Text())
        yield from _raised(raised, options)


def _raised(raised: Raised, options: Options) -> Iterator[Text]:
    exc = raised.exception
    check = isinstance(exc, CheckError)
    stack = frames(exc.__traceback__, options.hide)
    # A file that does not compile has no frame of its own, and its message says where it is.
    if stack and (any(map(is_users, stack)) or not isinstance(exc, SyntaxError)):
        yield Text("Traceback (most recent call last):", "bold")
        yield from _entries(fold(stack, users_only=check), options, with_shapes=not check)
    yield from _message(exc)
    if isinstance(exc, CheckError):
        yield from report_lines(exc.report, options.label)
    elif layer := _or_else("", failing_layer, stack):
        yield Text.assemble("In layer ", (layer, "cyan"))
    for note in raised.notes:
        yield from map(Text, printable(note).split("\n"))
    total = len(raised.members) + raised.more_members
    for number, member in enumerate(raised.members, 1):
        yield Text(f"+-- {number} of {total}", "dim")
        yield from (Text.assemble(("| ", "dim"), line) for line in _chain(member, options))
    if raised.more_members:
        yield Text(f"+-- and {plural(raised.more_members, 'more exception')}", "dim")


def _message(exc: BaseException) -> Iterator[Text]:
    styled = Text(printable(_wording(exc)))
    if kind := re.search(r"^([^\s:]+)(.*)", styled.plain, re.MULTILINE):
        styled.stylize("bold red", *kind.span(1))
        styled.stylize("bold", *kind.span(2))
    yield from styled.split("\n")


def _wording(exc: BaseException) -> str:
    if isinstance(exc, SyntaxError | NameError | AttributeError | ImportError):
        # Python's own has the caret and the "Did you mean" hints, but walks the whole chain.
        stock = traceback.TracebackException.from_exception(exc, limit=0, compact=True)
        stock.__notes__ = None
        return "".join(stock.format_exception_only()).removesuffix("\n")
    kind = type(exc)
    home = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    if isinstance(exc, CheckError):
        message = headline(exc.report)
    else:
        message = _or_else("<str() failed>", str, exc)
    return f"{home}{kind.__qualname__}: {message}".removesuffix(": ")


def _entries(entries: list[Entry], options: Options, with_shapes: bool) -> Iterator[Text]:
    listed = [entry for entry in entries if isinstance(entry, Frame)]
    for filename in {frame.filename for frame in listed}:
        linecache.checkcache(filename)
    innermost = [id(frame) for frame in listed if is_users(frame)][-_INNERMOST:]
    widths = [_location(frame, options).cell_len for frame in listed if is_users(frame)]
    column = max((width for width in widths if width <= _ALIGNED), default=0)
    for entry in entries:
        match entry:
            case Hidden(count, packages):
                where = one_line(", ".join(packages))
                yield Text(f"  ... {plural(count, 'frame')} hidden in {where}", "dim")
            case Repeat(period, count):
                what = "the frame above repeats" if period == 1 else f"the {period} above repeat"
                yield Text(f"  ... {what} {plural(count, 'more time')}", "dim")
            case Frame():
                near = id(entry) in innermost
                yield from _frame(entry, options, column, near)
                if options.show_locals and is_users(entry):
                    details = _or_else(list[str](), local_lines, entry)
                else:
                    wanted = with_shapes and (near or entry is entries[-1])
                    details = [_or_else("", shapes, entry)] if wanted else []
                yield from (Text.assemble("      ", (line, "cyan")) for line in details if line)


def _location(frame: Frame, options: Options) -> Text:
    place = f"{options.label(frame.filename)}:{frame.lineno}"
    if not is_users(frame):
        return Text(f"  {place} in {one_line(frame.name)}", "dim")
    return Text.assemble("  ", (place, "magenta"), " in ", (one_line(frame.name), "bold"))


def _frame(frame: Frame, options: Options, column: int, near: bool) -> Iterator[Text]:
    location = _location(frame, options)
    lines = _or_else(list[str](), source, frame)
    if not 0 < frame.lineno <= len(lines):
        yield location
    elif not (options.screen and is_users(frame)):
        gap = " " * (max(column - location.cell_len, 0) + 2)
        code = one_line(lines[frame.lineno - 1].strip())
        yield Text.assemble(location, gap, code, style=location.style)
    else:
        yield location
        yield from _excerpt(frame, lines, near)


def _excerpt(frame: Frame, lines: list[str], near: bool) -> Iterator[Text]:
    first = last = frame.lineno
    where = span(frame)
    if near:
        first = max(first - _BEFORE, min(frame.live.f_code.co_firstlineno, first), 1)
        last = min(max(last + _AFTER, min(where[1], last + 6) if where else 0), len(lines))
    texts = {n: one_line(lines[n - 1].rstrip().expandtabs(4)) for n in range(first, last + 1)}
    texts = {n: text for n, text in texts.items() if text or first < n < last or n == frame.lineno}
    indent = min(len(text) - len(text.lstrip()) for text in texts.values() if text or not near)
    # The terminal's own sixteen colours suit both light and dark backgrounds.
    syntax = Syntax("", "python", theme="ansi_light")
    for number, text in texts.items():
        failing = number == frame.lineno
        code = syntax.highlight(text[indent:]) if failing else Text(text[indent:], "dim")
        code.rstrip()
        # Columns count bytes of the line as it is in the file.
        exact = text.isascii() and lines[number - 1].startswith(text)
        if failing and near and exact and where and where[1] == number:
            code.stylize("underline", where[2] - indent, where[3] - indent)
        marker = ("  > ", "bold red") if failing and near else "    "
        yield Text.assemble(marker, (f"{number:>{len(str(last))}}  ", "dim"), code)


def _or_else(default: T, look: Callable[..., T], subject: object) -> T:
    """The user's objects can do anything when looked at, and the traceback matters more."""
    with contextlib.suppress(Exception):
        return look(subject)
    return default
