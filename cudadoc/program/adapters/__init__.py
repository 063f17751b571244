"""What cudadoc knows of other libraries, one file for each. No adapter imports its library.

`adapt(value)` answers the questions that several libraries can answer, as `protocol.Adapter` lists them. What only one
library has is a plain function in its file.
"""

from ..objects import peek
from . import accelerate, datasets, fastai, lightning, pandas, torch_geometric, transformers
from .protocol import Adapter

_ADAPTERS: dict[tuple[str, str], type[Adapter]] = {
    ("accelerate", "DataLoaderAdapter"): accelerate.LoaderAdapter,
    ("datasets", "Dataset"): datasets.DatasetAdapter,
    ("datasets", "DatasetDict"): datasets.DatasetDictAdapter,
    ("fastai", "Datasets"): fastai.ItemsAdapter,
    ("fastai", "Learner"): fastai.LearnerAdapter,
    ("fastai", "Tabular"): fastai.ItemsAdapter,
    ("fastai", "TfmdLists"): fastai.ItemsAdapter,
    ("lightning", "Strategy"): lightning.StrategyAdapter,
    ("lightning", "Trainer"): lightning.TrainerAdapter,
    ("pandas", "DataFrame"): pandas.TableAdapter,
    ("pandas", "Series"): pandas.TableAdapter,
    ("pytorch_lightning", "Strategy"): lightning.StrategyAdapter,
    ("pytorch_lightning", "Trainer"): lightning.TrainerAdapter,
    ("torch_geometric", "BaseData"): torch_geometric.GraphAdapter,
    ("transformers", "Trainer"): transformers.TrainerAdapter,
}


def adapt(value: object) -> Adapter:
    """Wraps an object in its library's adapter. Any other object gets one that knows nothing of it."""
    bases = ((module.partition(".")[0], name) for module, name, _ in peek.lineage(type(value)))
    return next((_ADAPTERS[base] for base in bases if base in _ADAPTERS), Adapter)(value)
