"""Each score beside pycocotools or its formula."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from agents.hevc.boxes import read_boxes
from jaxenv.coding.build import LABELED_MAP, MAP, MIOU, Detections
from jaxenv.core import InputError
from jaxenv.vision.detections import objects_lost


def scene(random):
    count = random.randint(6)
    boxes = np.hstack([random.uniform(0, 0.5, (count, 2)), random.uniform(0.1, 0.5, (count, 2))])
    true = Detections(
        boxes, random.randint(3, size=count), np.ones(count), random.rand(count) < 0.2
    )
    twice = np.tile(boxes, (2, 1)) * random.uniform(0.85, 1.15, (2 * count, 4))
    return Detections(twice, np.tile(true.classes, 2), random.rand(2 * count)), true


def by_pycocotools(pairs):
    def listed(each):
        return [
            {"image_id": i, "category_id": int(found.classes[k]), "score": found.confidences[k]}
            | {"bbox": list(500 * found.boxes[k]), "area": 1}
            | {"iscrowd": found.crowds is not None and int(found.crowds[k])}
            for i, found in enumerate(each)
            for k in range(len(found.classes))
        ]

    found, true = map(listed, zip(*pairs, strict=True))
    labels = COCO()
    labels.dataset = {
        "info": {},
        "images": [{"id": i} for i in range(len(pairs))],
        "categories": [{"id": i} for i in range(3)],
        "annotations": [box | {"id": i} for i, box in enumerate(true, 1)],
    }
    labels.createIndex()
    evaluation = COCOeval(labels, labels.loadRes(found), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[0]


def test_map_is_pycocotools_own_and_a_weight_repeats_a_photo():
    random = np.random.RandomState(0)
    pairs = [scene(random) for _ in range(12)]
    weights = np.array([np.ones(12), random.randint(3, size=12)])
    repeated = [pair for pair, n in zip(pairs, weights[1], strict=True) for _ in range(int(n))]
    expected = [by_pycocotools(pairs), by_pycocotools(repeated)]
    assert 0.1 < expected[0] < 0.9
    np.testing.assert_allclose(LABELED_MAP.total(pairs, weights), expected, atol=1e-9)


def test_only_the_originals_sure_objects_count():
    boxes = np.array([[0, 0, 0.4, 0.4], [0.5, 0.5, 0.2, 0.2]])
    original = Detections(boxes, np.array([1, 2]), np.array([0.9, 0.3]))
    assert MAP.total([MAP.record(original.above(0.5), original)], np.ones((1, 1))) > 0.9999
    assert objects_lost(original.above(0.5), original) == pytest.approx(0)
    assert objects_lost(original.above(1), original) == 1
    narrower = original._replace(boxes=boxes * [1, 1, 0.75, 1])
    assert objects_lost(narrower, original) == pytest.approx(0.5)
    crowd = Detections(boxes, np.array([1, 1]), np.array([0.9, 0.8]))
    assert objects_lost(crowd.above(0.85), crowd) == pytest.approx(0.5)
    with pytest.raises(InputError, match="no objects"):
        MAP.total([MAP.record(original, original.above(1))], np.ones((1, 1)))


def test_miou_pools_the_photos_and_leaves_out_absent_classes():
    first = MIOU.record(np.array([[0, 0, 3, 3]]), np.array([[0, 3, 3, 3]]))
    second = MIOU.record(np.zeros((2, 2), int), np.zeros((2, 2), int))
    totals = MIOU.total([first, second], np.array([[1, 1], [0, 1]]))
    np.testing.assert_allclose(totals, [(5 / 6 + 2 / 3) / 2, 1])


def test_yolo_and_coco_labels_read_alike(tmp_path):
    photos, classes = {n: tmp_path / n for n in ("a.jpg", "b.jpg")}, [str(i) for i in range(91)]
    classes[13] = "stop sign"
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf11 0.5 0.25 0.2 0.1\r\n\r\n")
    images = [{"id": n, "file_name": f"val\\{n}", "width": 200, "height": 100} for n in photos]
    box = {"image_id": "a.jpg", "category_id": 7, "bbox": [80, 20, 40, 10]}
    stored = {
        "images": images,
        "annotations": [box],
        "categories": [{"id": 7, "name": "Stop Sign"}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(stored))
    for path in (tmp_path, tmp_path / "coco.json"):
        labels = read_boxes(path, photos, classes)
        np.testing.assert_allclose(labels["a.jpg"].boxes, [[0.4, 0.2, 0.2, 0.1]])
        assert labels["a.jpg"].classes.tolist() == [13] and not len(labels["b.jpg"].boxes)
    with pytest.raises(InputError, match="no classes named 'Stop Sign'"):
        read_boxes(tmp_path / "coco.json", photos, ["cat"])
    box["bbox"][0] = float("nan")
    (tmp_path / "coco.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="a bbox must be four numbers"):
        read_boxes(tmp_path / "coco.json", photos, classes)
    for line in ("11 100 50 20 10", "80 0.5 0.5 0.1 0.1", "1 0.1 0.1 0.2 0.1 0.2", "cat"):
        (tmp_path / "b.txt").write_text(f"\n{line}")
        with pytest.raises(InputError, match=r"b\.txt, line 2: needs a class from 0 to 79"):
            read_boxes(tmp_path, photos, classes)
