"""`Clips`: which frames it takes, what it makes of them, and videos that cannot be right."""

import pickle
import random
from collections import Counter

import pytest
import torch
from PIL import Image, ImageOps
from scenes import TO_FLOATS, with_draws_of
from support import encoded, picture, plain, write
from torch.utils.data import DataLoader
from torchvision.transforms import v2
from transforming import as_tensor, opened, seeds_of, stored

from tfbridge import (
    Clips,
    CorruptRecordError,
    FeatureError,
    Loader,
    Mix,
    TFRecordShards,
    encode_sequence_example,
)

pytestmark = pytest.mark.filterwarnings("ignore:Clips runs")

KEY, LABEL = "image/encoded", "clip/label/index"
CROP = [v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), v2.RandomPhotometricDistort()]
AS_STORED = v2.Identity()


def numbered_frames(count):
    return [encoded(Image.new("L", (6, 4), number), "PNG") for number in range(count)]


def as_feature_list(frames, label):
    return encode_sequence_example({LABEL: label}, {KEY: frames})


def as_bytes_list(frames, label):
    return {KEY: frames, LABEL: label} if frames else {LABEL: label}


@pytest.fixture(params=[as_feature_list, as_bytes_list])
def shard_of(request, tmp_path):
    def write_videos(videos):
        records = [request.param(frames, label) for label, frames in enumerate(videos)]
        return write(tmp_path / f"videos-{len(list(tmp_path.iterdir()))}", records)

    return write_videos


VIDEOS = [[encoded(picture(40, 52, 9 * n + t)) for t in range(5 + n)] for n in range(6)]


def frame_numbers(path, backend="auto", **options):
    dataset = TFRecordShards(path, transform=Clips(AS_STORED, **options), backend=backend)
    return [clip[:, 0, 0, 0].tolist() for clip, _ in dataset]


def test_a_clip_is_centred_and_a_short_video_repeats_its_last_frame(shard_of, backend):
    path = shard_of(map(numbered_frames, [20, 11, 10, 6, 1]))
    assert frame_numbers(path, backend, train=False, frames=4, stride=3) == [
        [5, 8, 11, 14],
        [0, 3, 6, 9],
        [0, 3, 6, 9],
        [0, 3, 5, 5],
        [0, 0, 0, 0],
    ]


def test_in_training_every_start_is_as_likely(shard_of):
    path = shard_of([numbered_frames(9)] * 1000 + [numbered_frames(3)])
    *clips, short = map(tuple, frame_numbers(path, train=True, frames=3, stride=2))
    counts = Counter(clips)
    assert counts.keys() == {(start, start + 2, start + 4) for start in range(5)}
    assert min(counts.values()) > 150 and short == (0, 2, 2)


def test_both_layouts_in_one_batch(tmp_path):
    layouts = [as_feature_list, as_bytes_list] * 2
    path = write(
        tmp_path / "f", [make(numbered_frames(3 + 2 * n), n) for n, make in enumerate(layouts)]
    )
    assert frame_numbers(path, train=False, frames=1) == [[1], [2], [3], [4]]


def test_all_frames_get_what_torchvision_makes_of_one_draw(tmp_path, shard_of, backend):
    steps = [*CROP, *TO_FLOATS]
    recipe = Clips(v2.Compose(steps), train=False, frames=3)
    assert recipe.python_steps == []
    dataset = TFRecordShards(shard_of(VIDEOS), transform=recipe, batch_size=6, backend=backend)
    ((clips, labels),) = dataset
    assert clips.shape == (6, 3, 3, 24, 24) and labels.tolist() == list(range(6))
    for clip, video, seed in zip(clips, VIDEOS, seeds_of(stored(tmp_path, VIDEOS[1]))):
        frames = video[(len(video) - 3) // 2 :][:3]
        expected = [as_tensor(*with_draws_of(seed, steps, opened(frame))) for frame in frames]
        assert torch.equal(clip, torch.stack(expected))


def test_steps_in_python_share_their_draws_too(shard_of):
    held = random.Random(0)

    def shift(image):
        return image.rotate(0, translate=(random.randrange(9), held.randrange(9)))

    transform = v2.Compose([v2.Resize(30), shift, v2.RandomCrop(20), *TO_FLOATS])
    recipe = Clips(transform, train=True, frames=4, channels_last=True)
    ((clips, _),) = TFRecordShards(shard_of([VIDEOS[0][:1]] * 8), transform=recipe, batch_size=8)
    assert clips.shape == (8, 4, 3, 20, 20) and clips.movedim(2, 4).is_contiguous()
    assert (clips == clips[:, :1]).all() and len(clips.unique(dim=0)) == 8


def test_frames_that_are_not_chosen_are_not_decoded(shard_of):
    frames = [b"no image"] * 9
    frames[3:6] = numbered_frames(3)
    assert frame_numbers(shard_of([frames]), train=False, frames=3) == [[0, 1, 2]]


def test_items_are_as_those_of_images(shard_of):
    path = shard_of(VIDEOS)
    views = [v2.Resize((8, 9)), v2.Compose([ImageOps.exif_transpose, v2.Resize(20), *TO_FLOATS])]
    options = {"label_key": None, "keep": [LABEL], "channels_last": True, "dtype": "float16"}
    recipe = Clips(views, train=True, frames=2, **options)
    (small, large), kept = next(iter(TFRecordShards(path, transform=recipe, batch_size=4)))
    assert (small.shape, large.shape) == ((4, 2, 3, 8, 9), (4, 2, 3, 20, 26))
    assert large.dtype == torch.float16 and large.movedim(2, 4).is_contiguous()
    assert kept[LABEL].tolist() == [0, 1, 2, 3]
    (clip,) = next(
        iter(TFRecordShards(path, transform=Clips(views[0], train=True, label_key=None)))
    )
    assert clip.shape == (16, 3, 8, 9) and clip.dtype == torch.uint8


def test_on_a_device(shard_of, device):
    path = shard_of(VIDEOS)
    transform = v2.Compose([*CROP, *TO_FLOATS, v2.RandomErasing(0.7, value="random")])
    for channels_last in False, True:
        options = {"train": True, "frames": 3, "channels_last": channels_last}
        recipes = Clips(transform, **options), Clips(transform, on_device="normalize", **options)
        on_host, there = (TFRecordShards(path, transform=r, batch_size=6) for r in recipes)
        ((expected, _),) = on_host
        ((found, _),) = Loader(there, device=device)
        assert torch.equal(found.cpu(), expected) and found.stride() == expected.stride()


def by_label(batches):
    return {int(n): plain(clip) for clips, labels in batches for clip, n in zip(clips, labels)}


def test_ranks_workers_the_cache_mixing_and_resuming(shard_of):
    path = shard_of(VIDEOS)
    recipe = Clips(v2.Compose(CROP), train=True, frames=2)

    def dataset(recipe=recipe, **options):
        return TFRecordShards(path, transform=recipe, **{"batch_size": 3, **options})

    expected = by_label(dataset())
    assert by_label(dataset(pickle.loads(pickle.dumps(recipe)), shuffle=True)) == expected
    assert by_label(DataLoader(dataset(), None, num_workers=2)) == expected
    ranks = [batch for rank in range(2) for batch in dataset(rank=rank, world_size=2)]
    assert by_label(ranks) == expected
    cached = dataset(cache=1 << 24)
    assert by_label(cached) == expected != by_label(cached)
    cached.set_epoch(0)
    assert by_label(cached) == expected
    mixed = Mix(
        [dataset(batch_size=None), dataset(batch_size=None).select([1, 2])], [3, 1], batch_size=4
    )
    assert [clips.shape for clips, _ in mixed] == [(4, 2, 3, 24, 24)] * 2

    loader = Loader(dataset())
    next(iter(loader))
    resumed = Loader(dataset())
    resumed.load_state_dict(loader.state_dict())
    assert by_label(resumed) == {label: expected[label] for label in (3, 4, 5)}


@pytest.mark.parametrize(
    ("frames", "error", "message"),
    [
        ([], FeatureError, "expected a video, found no frames"),
        ([VIDEOS[0][0], *numbered_frames(1)], FeatureError, "40 x 52 in frame 0 and 4 x 6 in"),
        ([VIDEOS[0][0], b"junk"], CorruptRecordError, "frame 1: "),
        ([b"\0\0\0\x18ftypmp42" + bytes(99)], CorruptRecordError, "It is a video file"),
    ],
)
def test_a_wrong_video_is_named_and_can_be_skipped(shard_of, frames, error, message):
    path = shard_of([*VIDEOS[:2], frames, VIDEOS[2]])
    options = {"transform": Clips(CROP[0], train=True, frames=2), "batch_size": 4}
    with pytest.raises(error, match=f"record 2 at .*feature 'image/encoded': .*{message}"):
        list(TFRecordShards(path, **options))
    ((_, labels),) = TFRecordShards(path, on_error="skip", remainder="uneven", **options)
    assert labels.tolist() == [0, 1, 3]


def test_a_wrong_key_gets_a_hint(shard_of):
    with pytest.raises(FeatureError, match=r"no frames.*closest stored keys are .*image/encoded"):
        frame_numbers(shard_of(VIDEOS), train=False, key="encoded")


def test_several_images_in_a_step(tmp_path):
    path = write(tmp_path / "f", [as_feature_list([VIDEOS[0][:2]], 0)])
    with pytest.raises(FeatureError, match="one frame in each step, found 2"):
        frame_numbers(path, train=False)


@pytest.mark.parametrize("options", [{"frames": 0}, {"stride": 0}, {"key": 1}, {"train": "no"}])
def test_wrong_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Clips(AS_STORED, **{"train": True, **options})
