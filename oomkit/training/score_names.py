"""A score's name in words, from the two short tables that a case's report has."""

from collections.abc import Mapping


def score_in_words(name: str, scores: Mapping[str, str], rivals: Mapping[str, str]) -> str:
    """Explain a name such as `recall@10` or `bm25_recall@10`.

    Args:
        name: The score's name, without `val_` or `test_`.
        scores: The words for each of the model's own scores. `{k}` stands for the number after the `@`.
        rivals: The words for each prefix, under which something else is scored in the same way.
    """
    base, _, k = name.partition("@")
    if base in scores:
        return scores[base].format(k=k)
    for prefix, rival in rivals.items():
        if name.startswith(f"{prefix}_"):
            return f"{name.removeprefix(f'{prefix}_')} of {rival}"
    return ""
