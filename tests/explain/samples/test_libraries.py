"""Samples under the libraries that own the training loop, and that fetch ahead or build their own loaders."""

import importlib.util

import pytest


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@needs("datasets")
def test_under_a_trainer_the_sample_has_its_row_and_the_line_of_its_map(origin_of):
    data = """
import datasets
from transformers import Trainer, TrainingArguments
raw = datasets.Dataset.from_dict({"text": [f"text {n}" for n in range(90)], "stars": [1] * 77 + [6] + [2] * 12})
def encode(row):
    features = [1.0, 2.0]
    return {
        "x": features,
        "label": row["stars"] - 1,
    }
encoded = raw.shuffle(seed=1).map(encode)
class Model(nn.Linear):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(super().forward(x), labels)}
options = dict(report_to=[], disable_tqdm=True, gradient_accumulation_steps=8, per_device_train_batch_size=2)
trainer = Trainer(Model(2, 2), TrainingArguments("out", **options), train_dataset=encoded)
"""
    origin = origin_of(data, "trainer.train()")

    (shown,) = origin["shown_samples"]
    assert (origin["dataset"], origin["sample_field"]) == ("encoded", "['label']")
    assert (shown["table"], shown["row"], shown["parts"]["text"]) == ("raw", "77", "text 77")
    assert (origin["made_by"], origin["made_at"]["code"]) == ("transform", '"label": row["stars"] - 1,')


@needs("accelerate")
def test_the_batch_that_accelerate_fetched_ahead_is_not_taken_for_the_failing_one(origin_of):
    data = """
from accelerate import Accelerator
loader = Accelerator().prepare(DataLoader(TensorDataset(torch.tensor([1] * 8 + [5] * 24)), 4))
"""
    assert origin_of(data, "for (y,) in loader:\n    classify(y)")["samples"] == [8, 9, 10, 11]


@needs("lightning")
@pytest.mark.thorough
def test_a_lightning_data_module_is_named_and_scanned(origin_of, scan_of):
    data = """
import lightning
class Data(lightning.LightningDataModule):
    def setup(self, stage):
        self.train_set = TensorDataset(torch.randn(60, 2), torch.tensor([5 * (n in (13, 44)) for n in range(60)]))
    def train_dataloader(self):
        return DataLoader(self.train_set, 4)
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)
    def training_step(self, batch, _):
        return F.cross_entropy(self.layer(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
data = Data()
"""
    origin = origin_of(data, "lightning.Trainer(devices=1, barebones=True, max_epochs=1).fit(Model(), data)")

    assert (origin["samples"], origin["dataset"]) == ([13], "data.train_set")
    assert [offender["index"] for offender in scan_of()["offenders"]] == [13, 44]


@needs("torch_geometric")
def test_a_graph_is_judged_by_its_own_nodes(origin_of):
    data = """
import torch_geometric as pyg
edges = lambda n: torch.tensor([[0, 1], [1, 3 if n == 7 else 2]])
graphs = [pyg.data.Data(x=torch.ones(3, 2), edge_index=edges(n)) for n in range(12)]
"""
    origin = origin_of(data, "for g in pyg.loader.DataLoader(graphs, 4):\n    g.x.cuda()[g.edge_index[1].cuda()]")

    assert (origin["samples"], origin["sample_field"]) == ([7], ".edge_index")


@needs("fastai")
@pytest.mark.thorough
def test_a_fastai_table_is_named_and_scanned(origin_of, scan_of):
    """It is last, since importing fastai patches torch."""
    data = """
import pandas as pd
from fastai.tabular.all import CategoryBlock, CrossEntropyLossFlat, Learner, TabularDataLoaders
table = pd.DataFrame({"size": np.arange(40.0), "kind": ["p", "q"] * 19 + ["r", "p"]})
loaders = TabularDataLoaders.from_df(
    table, cont_names=["size"], y_names="kind", y_block=CategoryBlock(), valid_idx=[0, 1, 2, 3], bs=4
)
class Model(nn.Linear):
    def forward(self, categories, numbers):
        return super().forward(numbers)
learn = Learner(loaders, Model(1, 2).cuda(), loss_func=CrossEntropyLossFlat())
"""
    origin = origin_of(data, "learn.fit(30)")  # it draws rows with replacement

    assert (origin["samples"], origin["shown_samples"][0]["row"]) == ([34], "38")
    assert [offender["index"] for offender in scan_of()["offenders"]] == [34]
