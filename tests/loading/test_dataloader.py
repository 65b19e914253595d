"""EpisodeDataset in a plain DataLoader."""

import pickle

import pytest
import torch
from episodes import assert_same
from torch.utils.data import DataLoader, Subset, default_collate

from rl_prep import EpisodeDataset, RlPrepError, Windows, build, shard
from rl_prep.loading.batcher import Batcher


def test_a_batch_is_made_in_one_go_and_not_copied(store, monkeypatch):
    data, made, real = EpisodeDataset(store, Windows(context=2)), [], Batcher.batches
    expected = default_collate([data[index] for index in (7, 2, 30)])
    monkeypatch.setattr(Batcher, "batches", lambda *arguments: made.append(real(*arguments)) or made[-1])
    (batch,) = DataLoader(Subset(data, [7, 2, 30]), 3)
    assert_same(batch, expected)
    assert type(batch) is dict and len(made) == 1 and batch["pixel_values"] is made[0][0]["pixel_values"]
    assert batch["input_ids"].data_ptr() != batch["actions"].data_ptr()


def test_a_collate_function_gets_a_list_of_samples_and_may_change_it(store):
    data = EpisodeDataset(store, Windows(context=0))

    def steps(change):
        def collate(samples):
            assert isinstance(samples, list) and all(isinstance(sample, dict) for sample in samples)
            change(samples)
            return default_collate(samples)

        return next(iter(DataLoader(data, 3, collate_fn=collate)))["step"].tolist()

    assert steps(list.pop) == [0, 1]
    assert steps(list.reverse) == [2, 1, 0]
    assert steps(lambda samples: samples[2].update(step=torch.tensor(9))) == [0, 1, 9]
    assert steps(lambda samples: samples[1]["step"].add_(4)) == [0, 5, 2]


def test_samples_leave_a_worker_as_plain_dicts(store):
    samples = next(iter(DataLoader(EpisodeDataset(store), 2, num_workers=1, collate_fn=list)))
    assert [type(sample) for sample in samples] == [dict, dict] and samples[1]["step"] == 1


def test_a_subclasss_own_getitem_is_used(store):
    class Doubling:
        def __getitem__(self, index):
            assert isinstance(index, int)
            return {"twice": 2 * super().__getitem__(index)["step"]}

    class Mine(Doubling, EpisodeDataset):
        pass

    assert next(iter(DataLoader(Mine(store), 3)))["twice"].tolist() == [0, 2, 4]


class Doubled:
    def __init__(self, dataset):
        self.dataset = dataset

    def __getattr__(self, name):
        return getattr(self.dataset, name)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return {"step": 2 * self.dataset[index]["step"]}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_wrapper_that_passes_attributes_on_has_its_getitem_run(workers, store):
    data = Doubled(EpisodeDataset(store))
    for wrapped, steps in ((data, [0, 2, 4]), (Subset(data, [2, 0, 1]), [4, 0, 2]), (Doubled(data), [0, 4, 8])):
        assert next(iter(DataLoader(wrapped, 3, num_workers=workers)))["step"].tolist() == steps


def test_a_proxy_without_python_code_has_its_getitem_run(store):
    data = EpisodeDataset(store)

    class Proxy:
        __getattr__ = staticmethod(data.__getattribute__)

        def __getitem__(self, index):
            return -data[index]["step"]

    assert next(iter(DataLoader(Proxy(), 3, sampler=range(3)))).tolist() == [0, -1, -2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resize": 4}, r"resize was \(8, 8\) and is now \(4, 4\)"),
        ({"normalize": "unit"}, "normalize was symmetric and is now unit"),
        ({"dtype": "float16"}, "dtype was"),
        ({"fit": "pad"}, "fit was"),
        ({"shift": 1}, "shift was"),
        ({"codec": "jpeg"}, "codec was"),
        ({"context": 2}, "recipe or split"),
    ],
)
def test_a_pickled_dataset_refuses_a_folder_that_now_gives_other_batches(change, message, store, tmp_path):
    def make(**options):
        return shard(store, tmp_path / "shards", **{"compact": True, "resize": 8, "overwrite": True} | options)

    data = EpisodeDataset(make())
    pickled, expected = pickle.dumps(data), data[:]
    make(**change)
    with pytest.raises(RlPrepError, match=f"changed after the dataset was opened: .*{message}"):
        pickle.loads(pickled)
    make(batch_size=3, shard_size="1kB")
    assert_same(pickle.loads(pickled)[:], expected)


def test_a_recipes_warnings_are_said_where_no_build_has_said_them(store, tmp_path, said):
    recipe = Windows(context=3, pad=False)
    data = EpisodeDataset(store, recipe)
    pickle.loads(pickle.dumps(data))
    assert said().count("Too short") == 1
    EpisodeDataset(build(store, tmp_path / "set", recipe))
    assert said().count("Too short") == 2
