"""The names in Accelerate that we lean on, to follow the loaders that it wraps for the Trainer."""

from ..internals import Internals

ACCELERATE = Internals(
    "accelerate",
    {
        "accelerate.state:PartialState": "_shared_state",
        "accelerate.data_loader:DataLoaderShard": """self.base_dataloader self.iteration
            self.end_of_dataloader""",
        "accelerate.data_loader:DataLoaderDispatcher": """self.base_dataloader self.iteration
            self.end_of_dataloader self.split_batches self.state""",
    },
)
