"""Downloads into the caches of the Hugging Face Hub and of `torch.hub`, the only writes that outlive a plan.

Of a model that is not in the cache a plan needs only its weights' shapes, which stand in their files' headers. Each
such file becomes a sparse one with just that header. It lies in the scratch folder, and only seems to be cached.
"""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from oomkit.check.child.sandbox.held import HeldBack
from oomkit.check.child.sandbox.redirect import unredirected
from oomkit.support.patches import Patches, pass_on

_SMALL = 2**20  # bytes, up to which a file is simply downloaded


def keep_downloads(patches: Patches, held: HeldBack, module: ModuleType, *names: str) -> None:
    """Let what these functions add to the caches stay there. A local file may be the plan's own work."""

    def kept(download: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(download)
        def downloaded(*args: Any, **kwargs: Any) -> Any:
            is_local = any(str(value).startswith("file:") for value in (*args[:1], kwargs.get("url")))
            if is_local:
                return pass_on(download, *args, **kwargs)
            with held.downloading():
                return pass_on(download, *args, **kwargs)

        return downloaded

    for name in names:
        patches.set(module, name, kept(getattr(module, name)))


def skip_weights(patches: Patches, held: HeldBack, module: ModuleType) -> None:
    """Make the Hub's client keep its downloads, and fetch only the headers of safetensors weights."""
    keep_downloads(patches, held, module, "hf_hub_download")
    download = module.hf_hub_download

    def headers_only(repo_id: str, filename: str, **options: Any) -> Any:
        is_weights = filename.endswith(".safetensors") and options.get("repo_type") in (None, "model")
        would_fetch = not (options.get("local_files_only") or options.get("dry_run"))
        if is_weights and would_fetch:
            path = _stand_in(module, held, repo_id, filename, options)
            if path:
                return str(path)
        return pass_on(download, repo_id, filename, **options)

    patches.set(module, "hf_hub_download", headers_only)


def _stand_in(hub: ModuleType, held: HeldBack, repo_id: str, filename: str, options: dict[str, Any]) -> Path | None:
    """Return the path of the file's stand-in, or None if the real call is to deal with it."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers

    name = f"{options['subfolder']}/{filename}" if options.get("subfolder") else filename
    url = hub.hf_hub_url(repo_id, name, revision=options.get("revision"), endpoint=options.get("endpoint"))
    headers = build_hf_headers(token=options.get("token"), headers=options.get("headers"))
    try:
        file = hub.get_hf_file_metadata(url, token=options.get("token"), headers=headers)
    except Exception:  # such as no network or no such file, which the real call words best
        return None
    cache = options.get("cache_dir") or constants.HF_HUB_CACHE
    repository = Path(cache, hub.repo_folder_name(repo_id=repo_id, repo_type="model"))
    folder = options.get("local_dir") or repository / "snapshots" / file.commit_hash
    path = Path(folder, name).expanduser()
    if file.size <= _SMALL or (repository / "blobs" / file.etag).exists():
        return None
    if not path.exists():
        header_length = int.from_bytes(_first_bytes(url, headers, 8), "little")
        header = _first_bytes(url, headers, 8 + header_length)
        path.parent.mkdir(parents=True, exist_ok=True)
        place = held.place(path, "w")
        with unredirected(), Path(place).open("wb") as stand_in:
            stand_in.write(header)
            stand_in.truncate(file.size)
        held.weights[str(path.resolve())] = f"{repo_id}/{name}"
    return path


def _first_bytes(url: str, headers: dict[str, str], count: int) -> bytes:
    from huggingface_hub.utils import get_session

    session = get_session()
    # Before version 1 it is a session of requests, which follows redirects unasked.
    options: dict[str, Any] = {"follow_redirects": True} if hasattr(session, "follow_redirects") else {}
    answer = session.get(url, headers=headers | {"Range": f"bytes=0-{count - 1}"}, **options)
    answer.raise_for_status()
    return answer.content[:count]
