"""A model that is not in the cache: a plan needs only its weights' shapes, which stand in their files' headers.

Each such file becomes a sparse one with just that header. It lies in the scratch folder, and only seems to be cached.
"""

from pathlib import Path
from types import ModuleType
from typing import Any

from oomkit.check.child.sandbox.held import HeldBack
from oomkit.check.child.sandbox.redirect import unredirected
from oomkit.support.patches import Patches, pass_on

_SMALL = 2**20  # bytes, up to which a file is simply downloaded


def skip_weights(patches: Patches, held: HeldBack, module: ModuleType) -> None:
    download = module.hf_hub_download

    def headers_only(repo_id: str, filename: str, **options: Any) -> Any:
        wanted = filename.endswith(".safetensors") and options.get("repo_type") in (None, "model")
        if wanted and not (options.get("local_files_only") or options.get("dry_run")):
            try:
                if path := _stand_in(module, held, repo_id, filename, options):
                    return str(path)
            except Exception:  # such as no network or no such file, which the real call words best
                pass
        return pass_on(download, repo_id, filename, **options)

    patches.set(module, "hf_hub_download", headers_only)


def _stand_in(hub: ModuleType, held: HeldBack, repo_id: str, filename: str, options: dict[str, Any]) -> Path | None:
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, get_session

    name = f"{options['subfolder']}/{filename}" if options.get("subfolder") else filename
    url = hub.hf_hub_url(repo_id, name, revision=options.get("revision"), endpoint=options.get("endpoint"))
    headers = build_hf_headers(token=options.get("token"), headers=options.get("headers"))
    file = hub.get_hf_file_metadata(url, token=options.get("token"), headers=headers)
    repository = Path(
        options.get("cache_dir") or constants.HF_HUB_CACHE, hub.repo_folder_name(repo_id=repo_id, repo_type="model")
    )
    path = Path(options.get("local_dir") or repository / "snapshots" / file.commit_hash, name).expanduser()
    if file.size <= _SMALL or (repository / "blobs" / file.etag).exists():
        return None
    if not path.exists():

        def first_bytes(count: int) -> bytes:
            answer = get_session().get(url, headers=headers | {"Range": f"bytes=0-{count - 1}"}, follow_redirects=True)
            return answer.raise_for_status().content[:count]

        header = first_bytes(8 + int.from_bytes(first_bytes(8), "little"))
        path.parent.mkdir(parents=True, exist_ok=True)
        place = held.place(path, "w")
        with unredirected(), Path(place).open("wb") as stand_in:
            stand_in.write(header)
            stand_in.truncate(file.size)
        held.weights[str(path.resolve())] = f"{repo_id}/{name}"
    return path
