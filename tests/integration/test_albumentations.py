"""albumentations 2 draws from generators of its own."""

import itertools

import albumentations as A
import pytest
from support import encoded, image_records, picture, shards, write

from tfbridge import EncodedImage, Loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def new_loader(tmp_path, forking):
    path = write(tmp_path / "f", image_records([encoded(picture(64, 64))] * 16))

    def create(workers, seed=None):
        either = A.OneOf([A.GaussNoise(), A.RandomBrightnessContrast()], p=1)
        augment = A.Compose([A.RandomCrop(16, 16), A.HorizontalFlip(), either], seed=seed)

        def transform(example):
            return augment(image=example["image/encoded"].numpy())["image"]

        features = {"image/encoded": EncodedImage()}
        return Loader(shards(path, features, transform=transform, batch_size=2), workers)

    return create


def images(batches):
    return [image.numpy().tobytes() for batch in batches for image in batch]


def test_every_worker_and_epoch_makes_other_draws(new_loader):
    loader = new_loader(2, seed=137)
    found = images(loader) + images(loader)
    assert len(set(found)) == 32
    assert images(new_loader(0)) == found[:16]


def test_resuming_gives_the_same_images(new_loader):
    first, resumed = new_loader(0), new_loader(2)
    start = images(itertools.islice(first, 3))
    resumed.load_state_dict(first.state_dict())
    assert start + images(resumed) == images(new_loader(0))
