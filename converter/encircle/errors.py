"""Defines the ways in which encircle refuses and warns. Each message is one line that names its cause."""

from collections.abc import Sequence
from typing import Literal, Self

_FOLDER = __file__.removesuffix("errors.py")


def one_line(text: str) -> str:
    """Escape line breaks and control characters, as names from a model may hold any."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def first_few(names: Sequence[str], shown: int = 3) -> str:
    """Return a list such as "a, b, c and 5 more"."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


class Caution(str):
    """A note that is a warning: the file may differ from the source, fail or be slow, or a request was not met."""

    effect: Literal["narrowed", "fallback", "warning"]
    is_asked: bool
    """A loss that a flag asks for is listed by `check`, but it is no warning."""

    def __new__(
        cls, text: str, effect: Literal["narrowed", "fallback", "warning"] = "warning", *, is_asked: bool = False
    ) -> Self:
        caution = super().__new__(cls, text)
        caution.effect, caution.is_asked = effect, is_asked
        return caution


class Cure(str):
    """A hint that says which keywords of `convert` it means, so that `check` can try it.

    A keyword is None if only the user can give its value.
    """

    keywords: dict[str, object]

    def __new__(cls, text: str, **keywords: object) -> Self:
        cure = super().__new__(cls, text)
        cure.keywords = keywords
        return cure


def is_warning(note: str) -> bool:
    return isinstance(note, Caution) and not note.is_asked


def prefixed(prefix: str, note: str) -> str:
    """Return the note behind a prefix. A warning stays one."""
    return Caution(prefix + note) if is_warning(note) else prefix + note


class ConversionError(Exception):
    """The base of every refusal. Its text is made of the signature, the nodes, the reason and the hints."""

    code = "system"
    """Wrappers tell refusals apart by this, so no code may ever change. docs/pipelines.md lists them."""

    def __init__(self, reason: str, *, node: object = None, hint: str = "", size_flags: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.signature: str | None = None
        self.nodes = [node] if node else []
        """The ONNX node or the tensor at fault, after the If and Loop nodes that hold it."""
        self.hints = [hint] if hint else []
        self.size_flags = size_flags
        """The flags that would fix the input sizes, if that helps. The driver spells them out."""
        self.more_problems = 0
        """The same target refuses the model for at least so many other causes."""

    @property
    def advice(self) -> list[str]:
        return [f"fix the input sizes with {self.size_flags}", *self.hints] if self.size_flags else self.hints

    def __str__(self) -> str:
        places = [f"signature '{self.signature}'"] if self.signature else []
        cause = ": ".join(map(str, [*places, *self.nodes, self.reason]))
        problems = "1 more problem" if self.more_problems == 1 else f"{self.more_problems} more problems"
        more = [f"`encircle check` lists {problems}"] if self.more_problems else []
        return one_line("; ".join([cause, *self.advice, *more]))


class InvalidModelError(ConversionError):
    """The source cannot be read, or breaks the rules of its format."""

    code = "invalid_model"


class OperandError(InvalidModelError):
    """An operator of the IR got operands that do not fit. That can be the model's fault only while it is lowered."""


class ImpossibleNodeError(InvalidModelError):
    """It is proven that a node fails whenever it is reached. Nothing else allows a branch to be dropped."""


class UnsupportedError(ConversionError):
    """The source is valid, but has no exact form on this target or passes a stated limit."""

    code = "unsupported"


class OptionError(ConversionError):
    """An option, a target file or a data file is wrong, or does not fit the model."""

    code = "bad_option"


class ArgumentError(OptionError, TypeError):
    """A public function got an argument of the wrong type, or one that it does not take."""


class OutputError(ConversionError):
    """The output cannot be written."""

    code = "cannot_write"


class StageError(ConversionError):
    """A stage that runs in another process is missing, failed or was killed."""

    code = "stage_failed"


class VerificationError(ConversionError):
    """The converted model does not compute what the source computes."""

    code = "verification_failed"


class AccuracyError(ConversionError):
    """Quantization keeps too little of what the source computes."""

    code = "accuracy"


class StrictError(ConversionError):
    """There are warnings, and --strict allows none."""

    code = "strict"


class InternalError(ConversionError):
    """encircle has a bug. It says nothing about the model, so no code may draw a conclusion from it."""

    code = "bug"

    def __str__(self) -> str:
        return f"this is a bug in encircle, please report it: {super().__str__()}"


UNEXPECTED = (ArithmeticError, AssertionError, AttributeError, LookupError, OperandError, TypeError, ValueError)
"""After the lowering, one of these is a bug of ours."""


def bug(error: Exception, node: object = None) -> InternalError:
    """Return the error for an unexpected exception. It names the node at work, and our line that met it."""
    import traceback

    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(_FOLDER)]
    place = f" at {frames[-1].filename.removeprefix(_FOLDER)}:{frames[-1].lineno}" if frames else ""
    return InternalError(f"{error!r}{place}", node=node)


def needs_fixed_sizes(reason: str, node: object = None) -> UnsupportedError:
    """Return a refusal that fixed input sizes would avoid."""
    return UnsupportedError(reason, node=node, size_flags="--input-shape")


def invalid_unless(condition: object, complaint: str, *details: object) -> None:
    """Refuse a model that breaks ONNX's rules, so that no runtime could run it. `details` fill the braces."""
    if not condition:
        raise InvalidModelError(complaint.format(*details))


def unsupported_unless(condition: object, complaint: str) -> None:
    """Refuse a model that is valid, or may be, but that encircle has no exact form for."""
    if not condition:
        raise UnsupportedError(complaint)
