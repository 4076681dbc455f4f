"""Progress bars for the hub's client."""

from typing import Any


def download_bar() -> Any:
    """A `tqdm_class` that shows nothing until bytes arrive: a model that is cached loads in silence."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            if options.get("unit") != "B":  # it counts files, cached or not
                options["disable"] = True
            super().__init__(*arguments, **options | {"delay": 0.2})

        def display(self, *arguments: Any, **options: Any) -> Any:
            return self.n and super().display(*arguments, **options)

    return Bar
