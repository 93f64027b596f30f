"""The table of every kind of fact, and the text that an origin's facts make together."""

from collections.abc import Iterable

from . import facts, reason_facts
from .facts import Context, Fact, Part, Phrase

# In the order of the text. Pickles find a kind here by the name of its class
# (see `_RECORDS` in report.py), so renaming a kind or a field needs a new `stored.VERSION`.
KINDS: tuple[type[Fact], ...] = (
    facts.Made,
    facts.CameIn,
    facts.FailedOn,
    facts.Layer,
    facts.WhichCall,
    facts.LoopStep,
    facts.LibraryLoop,
    facts.OnShard,
    facts.AtElement,
    facts.SourceLine,
    facts.LibraryLine,
    facts.Cause,
    facts.Formulas,
    facts.Given,
    facts.InsideLibrary,
    facts.ComputedAt,
    reason_facts.Jumped,
    reason_facts.Grew,
    reason_facts.LoopGiven,
    reason_facts.FromArgument,
    reason_facts.FromZeros,
    reason_facts.FromConstant,
    reason_facts.FromLine,
    reason_facts.Wrapped,
    reason_facts.InFloat64,
    reason_facts.LostAt,
    reason_facts.NoReason,
    facts.BecameNaN,
    facts.MaskedBy,
    facts.InfinityFrom,
    facts.Trail,
    facts.SideNote,
    facts.Advice,
    facts.StoredText,
)


def word_facts(facts: Iterable[Fact], context: Context) -> list[Part]:
    """The lines of an origin's text. Facts of the same kind keep their order."""
    phrases = []
    parts = []
    for fact in sorted(facts, key=lambda fact: KINDS.index(type(fact))):
        if isinstance(fact, Phrase):
            phrases.append(fact.word(context))
        else:
            parts += fact.word(context)
    if phrases:  # `StoredText` has its own first line.
        parts.insert(0, Part("place", ", ".join(phrases)))
    return parts
