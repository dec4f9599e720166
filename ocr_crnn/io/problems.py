"""Lines that cannot be used. All are named at once, and refused or with `skip_bad` left out."""

from oomkit.support.messages import InputError, log, reading_key

_MAX_NAMED = 20


def refuse_or_skip(problems: list[str], source: object, skip_bad: bool, others: int, is_last: bool = False) -> None:
    """Raise for these problems, or with `skip_bad` log them, if some `others` are left.

    After the check that `is_last`, no trial reads on to find what else the data needs.
    """
    if not problems:
        return
    named = "".join(f"\n  {problem}" for problem in problems[:_MAX_NAMED])
    if len(problems) > _MAX_NAMED:
        named += f"\n  ... and {len(problems) - _MAX_NAMED} more"
    message = f"{source}: {len(problems)} image(s) cannot be used.{named}"
    if not others:
        raise InputError(message)
    if not skip_bad:
        cure = f"Mend or remove them, or set {reading_key('skip_bad')}=true to go on without them."
        error = InputError(f"{message}\n{cure}")
        raise error if is_last else error.passed_by(skip_bad=True)
    log.warning("%s: skipping %d image(s).%s", source, len(problems), named)
