"""Files of a model, from a folder or from the Hugging Face hub."""

from contextlib import suppress
from pathlib import Path

from briskgpt.errors import UserError

SHORT_NAMES = {
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
    "distilgpt2": "distilbert/distilgpt2",
}


def find_file(source: str, name: str) -> Path | None:
    """The path of file `name` in a folder or a hub repository, or None if it has no such file.

    A cached file is used without asking the hub, so a second run needs no network.
    """
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None

    import huggingface_hub as hub
    from huggingface_hub import errors

    repo = SHORT_NAMES.get(source, source)
    try:
        cached = hub.try_to_load_from_cache(repo, name)
        if cached is not None:  # a path, or the hub's earlier word that there is no such file
            return Path(cached) if isinstance(cached, str) else None
        # One request with no retries: with no network, the download would try for minutes.
        with suppress(errors.RemoteEntryNotFoundError):  # the download caches that answer
            hub.get_hf_file_metadata(hub.hf_hub_url(repo, name), timeout=10)
        return Path(hub.hf_hub_download(repo, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.HFValidationError, errors.HfHubHTTPError) as error:
        status = getattr(getattr(error, "response", None), "status_code", "not a valid id")
        # A mirror may answer a bare 404 for a missing file and for a missing model alike.
        # Every model has one of two configs, so with neither it is the name that is wrong.
        bare = status == 404 and not isinstance(error, errors.RepositoryNotFoundError)
        if bare and (name != "config.json" or find_file(source, "adapter_config.json")):
            return None
        raise UserError(
            f"{source!r} is not a file or folder here, and the hub did not serve it ({status}). "
            f"Check the spelling, or use one of {', '.join(SHORT_NAMES)}."
        ) from None
    except Exception as error:  # the hub's HTTP client, and so its errors, change by version
        raise UserError(
            f"{name} of {repo} is not cached and could not be downloaded "
            f"({type(error).__name__}). Check the network, or name a local folder."
        ) from None
