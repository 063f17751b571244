"""Real training code inside the box. Imports are slow, so each test does several things."""

import importlib.util
import os
import textwrap

import pytest


def require(library):
    """Skips the test if the library is missing, or fails it where CUDADOC_TEST_LIBRARIES=1 says that all are there."""
    if not importlib.util.find_spec(library):
        (pytest.fail if os.environ.get("CUDADOC_TEST_LIBRARIES") == "1" else pytest.skip)(f"{library} is not installed")


@pytest.mark.colab
def test_torch_and_its_companions(sandbox):
    for name in ("model.pt", "model.safetensors", "rows.npy", "rows.csv", "image.png", "traced.pt", "trace.json"):
        sandbox.write(name, "the user's own")
    source = """
        import numpy, pandas, PIL.Image, safetensors.torch, torch
        weights = {"w": torch.arange(6.0)}
        os.makedirs("runs/new")
        for name in ("model.pt", Path("runs/new/model.pt"), "modèle.pt"):
            torch.save(weights, name)
            assert torch.load(name)["w"].sum() == torch.load(str(name), mmap=True)["w"].sum() == 15
        assert refused(lambda: torch.save(weights, "no/model.pt"), RuntimeError) is None  # as without cudadoc
        safetensors.torch.save_file(weights, "model.safetensors")
        assert safetensors.torch.load_file("model.safetensors")["w"].sum() == 15
        if hasattr(torch.jit, "trace"):
            torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("traced.pt")
            assert torch.jit.load("traced.pt")(-torch.ones(1)) == 0
        with torch.profiler.profile() as profile:
            torch.ones(1)
        profile.export_chrome_trace("trace.json")
        assert "traceEvents" in Path("trace.json").read_text()
        numpy.save("rows.npy", numpy.ones(3))
        numpy.load("rows.npy", mmap_mode="r+")[0] = 5
        assert numpy.load("rows.npy").sum() == 7
        pandas.DataFrame({"x": [1]}).to_csv("rows.csv")
        assert pandas.read_csv("rows.csv").x[0] == 1
        PIL.Image.new("L", (2, 2)).save("image.png")
        assert PIL.Image.open("image.png").size == (2, 2)

        class Cached(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                torch.save(index, f"runs/{index}.pt")
                return torch.full((1000,), index)
        torch.multiprocessing.set_sharing_strategy("file_system")
        for context in (None, "spawn"):
            loader = torch.utils.data.DataLoader(Cached(), 2, num_workers=2, multiprocessing_context=context)
            assert [(batch.is_shared(), int(batch.sum())) for batch in loader] == [(True, 1000), (True, 5000)]
        assert torch.load("runs/3.pt") == 3 and box.refusals == []
        asking = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: input("Label?"))
        print(refused(lambda: list(asking)))
    """
    assert "`Label?`" in sandbox.run(source)


@pytest.mark.thorough
def test_the_trainer_and_lightning_with_a_cached_model(sandbox):
    sandbox.write("out/config.json", "the user's own")
    cache = sandbox.user / "home/.cache/huggingface/hub/models--ada--tiny"
    snapshot = cache / "snapshots" / ("a" * 40)
    (cache / "refs").mkdir(parents=True)
    (cache / "refs/main").write_text(snapshot.name)
    sandbox.uncontained(f"""
        import json, numpy, os, safetensors.numpy
        os.makedirs("{cache}/blobs"), os.makedirs("{snapshot}"), os.chdir("{cache}/blobs")
        sizes = dict(vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
        json.dump(dict(sizes, model_type="bert"), open("config.json", "w"))
        safetensors.numpy.save_file({{"classifier.bias": numpy.float32([3, 4])}}, "model.safetensors")
        for name in os.listdir():
            os.symlink(f"../../blobs/{{name}}", f"{snapshot}/{{name}}")
    """)
    source = """
        import lightning, tokenizers, torch, transformers
        Classifier = transformers.AutoModelForSequenceClassification
        model = Classifier.from_pretrained("ada/tiny")
        assert model.classifier.bias.tolist() == [3, 4]
        rows = [{"input_ids": [1, 2], "labels": 1}] * 4
        settings = transformers.TrainingArguments(
            "out", max_steps=3, save_steps=1, save_total_limit=1, use_cpu=True, dataloader_num_workers=1
        )
        trainer = transformers.Trainer(model, settings, train_dataset=rows)
        trainer.train()
        trainer.save_model()
        assert Classifier.from_pretrained("out").classifier.bias.equal(model.classifier.bias)
        assert [name for name in os.listdir("out") if "checkpoint" in name] == ["checkpoint-3"]
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"hi": 0, "?": 1}, "?"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("words")
        assert transformers.AutoTokenizer.from_pretrained("words").encode("hi") == [0]

        class Lit(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch, _):
                self.log("loss", loss := self.layer(batch).sum())
                return loss
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        fitter = lightning.Trainer(max_epochs=2, accelerator="cpu", log_every_n_steps=1)
        fitter.fit(Lit(), torch.utils.data.DataLoader(torch.ones(4, 1), num_workers=1))
        Lit.load_from_checkpoint(fitter.checkpoint_callback.best_model_path)
        assert box.refusals == [], box.refusals
        print(refused(lambda: Classifier.from_pretrained("ada/not-cached")))
    """
    assert "Hugging Face Hub file that is not cached" in sandbox.run(source)


# Each writes something and reads it back. These libraries come with the `libraries` extra.
OPTIONAL = {
    "h5py": """
        with h5py.File("file", "w") as file:
            file["x"] = [1]
        with h5py.File("file", "a") as file:
            file["y"] = [2]
        assert list(h5py.File("file")) == ["x", "y"]
    """,
    "cv2": """
        import numpy
        os.rename("file", "file.png")
        assert cv2.imwrite("file.png", numpy.zeros((2, 3), "uint8")) and cv2.imread("file.png").shape == (2, 3, 3)
    """,
    "pyarrow": """
        import pandas, pyarrow.csv, pyarrow.parquet
        frame = pandas.DataFrame({"x": [1]})
        for kind in ("parquet", "feather"):
            getattr(frame, f"to_{kind}")("file")
            assert getattr(pandas, f"read_{kind}")("file").equals(frame)
        pyarrow.parquet.write_table(table := pyarrow.table({"x": [1]}), "file")
        assert pyarrow.parquet.read_table("file") == table
        pyarrow.csv.write_csv(table, "file")
        assert pyarrow.csv.read_csv("file") == table
    """,
    "soundfile": """
        soundfile.write("file", [0.5] * 3, 8000, format="WAV")
        assert soundfile.read("file")[0].tolist() == [0.5] * 3
    """,
    "tokenizers": """
        os.rename("file", "vocab.txt")
        tokenizers.models.WordPiece({"?": 0}).save(".")
        assert Path("vocab.txt").read_text() == "?\\n"
    """,
    "datasets": """
        Path("rows.csv").write_text("x\\n1\\n2\\n")
        rows = datasets.load_dataset("csv", data_files="rows.csv")["train"]
        rows.map(lambda row: {"y": 2 * row["x"]}, num_proc=2).save_to_disk("saved")
        assert datasets.load_from_disk("saved")["y"] == [2, 4]
    """,
    "matplotlib": """
        import matplotlib.pyplot as plot
        plot.plot([1, 2]), plot.show(), plot.savefig("figure.png")
        assert plot.imread("figure.png").ndim == 3
    """,
    "joblib": """
        joblib.dump(joblib.Parallel(n_jobs=2)(joblib.delayed(abs)(x) for x in (-1, -2)), "file")
        assert joblib.load("file") == [1, 2]
    """,
    "tensorboard": """
        writer = tensorboard.summary.Writer("runs")  # torch's SummaryWriter has the same EventFileWriter inside
        writer.add_scalar("loss", 1.0, step=0), writer.close()
        assert b"loss" in next(Path("runs").iterdir()).read_bytes()
    """,
    "wandb": """
        with wandb.init(project="birds") as run:
            wandb.log({"loss": 1.0})
            assert run.disabled
    """,
}


def test_lmdb_is_read_in_place_and_written_in_a_copy(sandbox):
    require("lmdb")
    put = "import lmdb\nwith lmdb.open('db') as db, db.begin(write=True) as step: step.put(b'{}', b'')\n"
    show = "with lmdb.open('db', readonly=True) as db: print(db.stat()['entries'])\n"
    sandbox.uncontained(put.format("a"))
    assert sandbox.run("import lmdb\n" + show + put.format("b") + show) == "1\n2\n"


THROUGH_PYTHON = {name: pytest.param(name, marks=pytest.mark.thorough) for name in ("matplotlib", "tensorboard")}


@pytest.mark.parametrize("library", [THROUGH_PYTHON.get(name, name) for name in OPTIONAL])
def test_other_libraries(sandbox, library):
    require(library)
    sandbox.write("file", "the user's own")
    source = f"import {library}\n{textwrap.dedent(OPTIONAL[library])}\nprint([each.what for each in box.refusals])"
    assert sandbox.run(source).splitlines()[-1] in ("[]", "['git rev-parse --show-toplevel']")  # wandb does without
