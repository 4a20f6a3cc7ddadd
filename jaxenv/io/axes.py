"""Which axis of an array is which: from the file, the user, its labels, or its shape.

Axes are letters: Z, Y and X for space, C for channels, S for a color picture's samples, T for time,
P for stage positions or wells, and ? where nothing says.
"""

from __future__ import annotations

from collections.abc import Callable

from jaxenv.core.errors import InputError

Shape = tuple[int, ...]
Note = Callable[[str], None]
FRAMES, SPACE, CHANNELS = "PT", "ZYX", "CS"
COLORS = ("red", "green", "blue")
_USUAL = {2: ("YX",), 3: ("ZYX", "YXC", "CYX"), 4: ("ZYXC", "CZYX", "ZCYX")}
_MOST_UNNAMED_CHANNELS = 4


def checked_axes(axes: str) -> str:
    """A user's axes in our letters. W, for wells, is P."""
    letters = axes.upper().replace("S", "C").replace("W", "P")
    is_known = set("YX") <= set(letters) <= set("PTZCYX")
    if not is_known or len(set(letters)) < len(letters):
        raise InputError(
            "axes must hold Y and X, and any of Z, C, T (time) and P (positions or wells) once, "
            f"not {axes!r}"
        )
    return letters


def as_given(shape: Shape, known: str, given: str) -> str:
    """The user's axes for one array. It may lack C, or add color samples or axes of length 1."""
    tries = [given, given + "S" * (known[-1] == "S" and "C" not in given), given.replace("C", "")]
    for letters in tries:
        if len(letters) == len(shape):
            pairs = zip(known, letters, strict=True)
            return "".join("S" if pair == ("S", "C") else pair[1] for pair in pairs)
    for letters in tries:
        if len(letters) == sum(length > 1 for length in shape):
            remaining = iter(letters)
            return "".join(next(remaining) if length > 1 else "P" for length in shape)
    raise InputError(f"--axes {given} does not fit its shape, {shape}")


def without_channels(shape: Shape, axes: str) -> tuple[Shape, str]:
    """The lengths and letters of the other axes, but for frames or depth of length 1."""
    kept = [i for i, a in enumerate(axes) if a in "YX" or (a not in CHANNELS and shape[i] > 1)]
    return tuple(shape[i] for i in kept), "".join(axes[i] for i in kept)


def fitted(shape: Shape, known: str, other: Shape, letters: str, channel: str) -> str | None:
    """The axes that make an array cover another: the same, or with one more that is `channel`."""
    if shape == other:
        return letters
    places = [
        i
        for i in range(len(shape))
        if known[i] in ("?", channel) and shape[:i] + shape[i + 1 :] == other
    ]
    orders = [letters[:i] + channel + letters[i:] for i in places]
    if len(orders) > 1:
        raise InputError(f"shape {shape} could be {' or '.join(orders)}; say which with --axes")
    return orders[0] if orders else None


def guessed(
    shape: Shape, known: str, note: Note, dims: int | None = None, channels: int | None = None
) -> str:
    """The likeliest axes for a shape. It is noted as a guess, or refused if none stands out.

    Args:
        shape: the array's.
        known: what its file says.
        note: is told of the guess.
        dims: 2 or 3, where a model expects that many axes of space.
        channels: how many channels it expects; None for any.
    """
    if "?" not in known:
        return known

    def fits(order: str) -> bool:
        side = dict(zip(order, shape, strict=True))
        if any(
            k not in ("?", o, "S" if o == "C" else o) for k, o in zip(known, order, strict=True)
        ):
            return False
        if "S" in known or len(order) == 2:
            return True
        if "C" not in order:
            return dims == 3 or (dims is None and side["X"] > _MOST_UNNAMED_CHANNELS)
        if dims is None:
            return order[-1] == "C" and side["C"] <= _MOST_UNNAMED_CHANNELS
        is_short = side["C"] < min(side["Y"], side["X"])
        return dims == len(order) - 1 and (side["C"] == channels if channels else is_short)

    orders = list(filter(fits, _USUAL.get(len(shape), ())))
    if len(orders) > 1:  # there are usually fewer channels than slices
        fewest = min(shape[order.find("C")] for order in orders)
        orders = [order for order in orders if shape[order.find("C")] == fewest]
    if len(orders) != 1:
        raise InputError(
            f"nothing says which axis of its shape {shape} is which; name them with --axes, "
            "as in TYX for frames, ZYX for a volume, or CYX for channels"
        )
    order = orders[0][:-1] + "S" if known[-1] == "S" else orders[0]
    if len(order) > 2:
        note(guess_note(order))
    return order


def guess_note(axes: str) -> str:
    """What to say of axes that the file did not name."""
    return f"no axes are named, so it is read as {axes.replace('S', 'C')}; --axes changes that"
