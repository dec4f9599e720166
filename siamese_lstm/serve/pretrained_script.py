"""Turn texts into vectors, and print a line of JSON for each.

Needs sentence-transformers, whose own format this folder has. From Python: `SentenceTransformer(FOLDER).encode(texts)`.
"""

import argparse
import json
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+")
    texts = parser.parse_args().texts
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(
        str(Path(__file__).parent), local_files_only=True, model_kwargs={"use_kernels": False}
    )
    for text, vector in zip(texts, encoder.encode(texts, normalize_embeddings=True), strict=True):
        print(json.dumps({"text": text, "vector": vector.tolist()}, ensure_ascii=False))


if __name__ == "__main__":
    main()
