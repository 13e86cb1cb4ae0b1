"""Public datasets as they unpack, in miniature. Each is read with no flag, or refused with commands that run."""

import shlex

import pytest
from PIL import Image
from trees import PHOTO, bands, commands_in, each, lines, voc_xml, write

from hf_vit_igpt import InputError, inspect_data

TWO, SIX = range(2), range(6)
MASK = bands(0, 255)
LITTER = {"README.md": "# Data\n![](teaser_figure.png)", "teaser_figure.png": PHOTO, "LICENSE": "MIT"}
LITTER |= {"__MACOSX/._a.jpg": "junk", ".DS_Store": "junk"}


def classes(pattern, names=("cat", "dog"), items=TWO, content=PHOTO):
    return {pattern.format(name, item): content for name in names for item in items}


def splits(pattern, names=("train", "test"), **options):
    return {
        file: content for name in names for file, content in classes(pattern.replace("SPLIT", name), **options).items()
    }


def drive(split, ids):
    masks = each(f"DRIVE/{split}/1st_manual/{{}}_manual1.gif", ids, MASK)
    fields_of_view = each(f"DRIVE/{split}/mask/{{}}_{split}_mask.gif", ids, MASK)
    return each(f"DRIVE/{split}/images/{{}}_{split}.tif", ids) | masks | fields_of_view


PETS = [f"{breed}_{index}" for breed in ("Bengal", "great_pyrenees") for index in (1, 2)]
BIRDS = list(enumerate((f"00{kind}.Bird_{kind}/Bird_{kind}_{index}" for kind in (1, 2) for index in TWO), start=1))
CARDS = [
    (split, card, index) for split in ("train", "test") for card in ("ace of clubs", "two of clubs") for index in TWO
]
XRAYS = [(f"patient0{index}", marks) for index, marks in enumerate(["1.0,,0.0", "-1.0,1.0,", ",1.0,1.0", "1.0,1.0,"])]

# The files; then the task, the sizes of the splits, and the classes.
READ = {
    "class folders with a README": (classes("set/{}/{}.jpg") | LITTER, "classification", {"train": 4}, ["cat", "dog"]),
    "face masks": (
        classes("data/{0}/{0}_{1}.jpg", ("with_mask", "without_mask")),
        "classification",
        {"train": 4},
        ["with_mask", "without_mask"],
    ),
    "a class called label": (
        classes("{}/{}.png", ("invoice", "label", "receipt")),
        "classification",
        {"train": 6},
        ["invoice", "label", "receipt"],
    ),
    "sprites": (
        each("item/{}.png", ["mask", "gold", "gold_mask", "naga_mask", *(f"ring{index}" for index in range(12))])
        | each("monster/{}.png", ["naga", "naga_mage"])
        | {"Preview.png": PHOTO, "License.txt": "CC0"},
        "classification",
        {"train": 18},
        ["item", "monster"],
    ),
    "playing cards": (
        {f"{split}/{card}/{index}.jpg": PHOTO for split, card, index in CARDS}
        | {"model.h5": "weights"}
        | {
            "cards.csv": lines(
                "0,{0}/{1}/{2}.jpg,{1},ace,{0}", CARDS, "class index,filepaths,labels,card type,data set"
            )
        },
        "classification",
        {"train": 4, "test": 4},
        ["ace of clubs", "two of clubs"],
    ),
    "a competition whose test images only the sample submission names": (
        each("images/i{}.jpg", SIX)
        | {"sample_submission.csv": "id,label\ni4,cat\ni5,cat"}
        | {"train.csv": "id,label\ni0,cat\ni1,cat\ni2,dog\ni3,dog"},
        "classification",
        {"train": 4, "test": 2},
        ["cat", "dog"],
    ),
    "Oxford Pets": (
        each("images/{}.jpg", [*PETS, "Bengal_9"])
        | each("annotations/trimaps/{}.png", PETS, bands(1, 2, 3))
        | each("annotations/xmls/{}.xml", PETS[::2], voc_xml())
        | {"images/Bengal_1.mat": "", "annotations/README": ""}
        | {"annotations/list.txt": lines("{} 1 1 1", PETS, "#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37 Class ids")}
        | {
            "annotations/trainval.txt": lines("{} 1 1 1", PETS[::2]),
            "annotations/test.txt": lines("{} 1 1 1", PETS[1::2]),
        },
        "classification",
        {"train": 2, "test": 2},
        ["Bengal", "great_pyrenees"],
    ),
    "CUB": (
        {f"CUB/images/{name}.jpg": PHOTO for _, name in BIRDS}
        | {f"segmentations/{name}.png": MASK for _, name in BIRDS}
        | {"CUB/images.txt": lines("{} {}.jpg", BIRDS), "CUB/train_test_split.txt": "1 1\n2 0\n3 1\n4 0"}
        | {"CUB/image_class_labels.txt": "1 1\n2 1\n3 2\n4 2", "CUB/classes.txt": "1 001.Bird_1\n2 002.Bird_2"},
        "classification",
        {"train": 2, "test": 2},
        ["001.Bird_1", "002.Bird_2"],
    ),
    "MVTec AD": (
        each("train/good/00{}.png", TWO)
        | classes("test/{}/00{}.png", ("good", "crack"))
        | each("ground_truth/crack/00{}_mask.png", TWO, MASK)
        | {"readme.txt": "", "license.txt": ""},
        "anomaly",
        {"train": 2, "test": 4},
        ["crack", "good"],
    ),
    "KolektorSDD": (
        classes("kos0{}/Part{}.jpg", range(1, 6)) | classes("kos0{}/Part{}_label.bmp", range(1, 6), content=MASK),
        "segmentation",
        {"train": 10},
        ["background", "foreground"],
    ),
    "brain MRI with a table of patients": (
        classes("lgg/TCGA_{0}/TCGA_{0}_{1}.tif", ("CS_49", "DU_58"))
        | classes("lgg/TCGA_{0}/TCGA_{0}_{1}_mask.tif", ("CS_49", "DU_58"), content=MASK)
        | {"lgg/data.csv": "Patient,age\nTCGA_CS,50\nTCGA_DU,61"},
        "segmentation",
        {"train": 4},
        ["background", "foreground"],
    ),
    "masks that a table names too": (
        each("Image/{}.jpg")
        | each("Mask/{}.png", content=MASK)
        | {"metadata.csv": lines("{0}.jpg,{0}.png", header="Image,Mask")},
        "segmentation",
        {"train": 4},
        ["background", "foreground"],
    ),
    "Cityscapes": (
        each("leftImg8bit/{0}/ulm/{0}_1_leftImg8bit.png", ("train", "val"))
        | {
            f"gtFine/{split}/ulm/{split}_1_gtFine_{kind}": content
            for split in ("train", "val")
            for kind, content in (
                ("labelIds.png", bands(7, 8)),
                ("instanceIds.png", MASK),
                ("color.png", PHOTO),
                ("polygons.json", "{}"),
            )
        },
        "segmentation",
        {"train": 1, "validation": 1},
        ["7", "8"],
    ),
    "SegNet's CamVid": (
        each("{0}/{0}1.png", ("train", "val"))
        | each("{0}annot/{0}1.png", ("train", "val"), bands(0, 1))
        | {
            f"{split}.txt": f"/SegNet/{split}/{split}1.png /SegNet/{split}annot/{split}1.png"
            for split in ("train", "val")
        },
        "segmentation",
        {"train": 1, "validation": 1},
        ["0", "1"],
    ),
    "Penn-Fudan": (
        each("Ped/PNGImages/Ped0{}.png", TWO)
        | each("Ped/Annotation/Ped0{}.txt", TWO, "# PASCAL Annotation Version 1.00")
        | {"Ped/PedMasks/Ped00_mask.png": bands(0, 1), "Ped/PedMasks/Ped01_mask.png": bands(0, 1, 2)}
        | {"Ped/added-object-list.txt": "# image\tobject index\nPed00.png\t2\nPed01.png\t1", "Ped/readme.txt": ""},
        "detection",
        {"train": 2},
        ["object"],
    ),
    "VOC files with the tables that were made from them": (
        each("images/r{}.jpg")
        | each("annotations/r{}.xml", content=voc_xml())
        | {
            f"data/{name}_labels.csv": lines("r{}.jpg,cat,1,1,9,9", rows, "filename,class,xmin,ymin,xmax,ymax")
            for name, rows in (("train", range(3)), ("test", [3]), ("all", range(4)))
        },
        "detection",
        {"train": 3, "test": 1},
        ["cat"],
    ),
    "Roboflow's YOLO": (
        each("{}/images/a_jpg.rf.1f.jpg", ("train", "valid"))
        | {"README.roboflow.txt": "Exported, with 2 images"}
        | each("{}/labels/a_jpg.rf.1f.txt", ("train", "valid"), "0 .5 .5 .5 .5")
        | {"data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [' cat ']"},
        "detection",
        {"train": 1, "validation": 1},
        ["cat"],
    ),
    "nnU-Net": (
        each("images{0}/case{0}_0000.png", ("Tr", "Ts"))
        | each("labels{0}/case{0}.png", ("Tr", "Ts"), bands(0, 1))
        | {"dataset.json": {"labels": {"background": 0, "road": 1}}},
        "segmentation",
        {"train": 1, "test": 1},
        ["background", "road"],
    ),
    "DUTS": (
        classes("DUTS-{0}/DUTS-{0}-Image/{1}.jpg", ("TR", "TE"), SIX)
        | classes("DUTS-{0}/DUTS-{0}-Mask/{1}.png", ("TR", "TE"), SIX, MASK),
        "segmentation",
        {"train": 6, "test": 6},
        ["background", "foreground"],
    ),
    "GlaS, whose splits are in the names of the files": (
        classes("{}_{}.bmp", ("train", "testA", "testB"))
        | classes("{}_{}_anno.bmp", ("train", "testA", "testB"), content=MASK),
        "segmentation",
        {"train": 2, "test": 4},
        ["background", "foreground"],
    ),
    "DAVIS, whose lists name videos": (
        classes("JPEGImages/480p/{}/{}.jpg")
        | classes("Annotations/480p/{}/{}.png", content=MASK)
        | {"ImageSets/2017/train.txt": "cat", "ImageSets/2017/val.txt": "dog"},
        "segmentation",
        {"train": 2, "validation": 2},
        ["background", "foreground"],
    ),
    "Kaggle's CIFAR-10, whose splits share their ids": (
        classes("{}/{}.png", ("train", "test"), (1, 2))
        | {"trainLabels.csv": "id,label\n1,cat\n2,dog", "sampleSubmission.csv": "id,label\n1,cat\n2,cat"},
        "classification",
        {"train": 2, "test": 2},
        ["cat", "dog"],
    ),
    "Set5": (each("SRF_2/img_{}_HR.png") | each("SRF_2/img_{}_LR.png"), "restoration", {"train": 4}, []),
}

# The files; then the flag of the right reading, and what that gives.
REFUSED = {
    "DRIVE": (
        drive("training", (21, 22)) | drive("test", ("01", "02")),
        "DRIVE/{split}/1st_manual/{id}_manual1.gif",
        {"train": 2, "test": 2},
        ["0", "1"],
    ),
    "DeepCrack": (
        classes("{}_img/{}.jpg", ("train", "test")) | classes("{}_lab/{}.png", ("train", "test"), content=MASK),
        "{split}_lab/{id}.png",
        {"train": 2, "test": 2},
        ["background", "foreground"],
    ),
    "CHASE_DB1": (
        each("Image_0{}L.jpg")
        | each("Image_0{}L_1stHO.png", content=MASK)
        | each("Image_0{}L_2ndHO.png", content=MASK),
        "{id}_1stHO.png",
        {"train": 4},
        ["background", "foreground"],
    ),
    "masks in a folder of any name": (
        each("scan/p{}7.jpg", SIX) | each("lung/p{}7.png", SIX, MASK),
        "--mask_pattern",
        {"train": 6},
        ["background", "foreground"],
    ),
    "two classes, one of which is called label": (
        classes("{}/{}.png", ("invoice", "label")),
        "folders",
        {"train": 4},
        ["invoice", "label"],
    ),
    "instance ids under a plain name": (
        each("images/{}.jpg", (1, 2, 3)) | {f"masks/{count}.png": bands(*range(count + 1)) for count in (1, 2, 3)},
        "detection",
        {"train": 3},
        ["object"],
    ),
    "CheXpert": (
        {f"train/{row[0]}/study1/view1.jpg": PHOTO for row in XRAYS}
        | {
            "train.csv": "Path,Sex,Edema,Fracture,Pneumonia\n"
            + "".join(
                f"CheXpert-v1.0/train/{row[0]}/study1/view1.jpg,{'FM'[index % 2]},{row[1]}\n"
                for index, row in enumerate(XRAYS)
            )
        },
        "skip",
        {"train": 3},
        ["Edema", "Fracture", "Pneumonia"],
    ),
    "an archive that holds itself again": (
        splits("xray/SPLIT/{}/{}.jpg") | splits("xray/xray/SPLIT/{}/{}.jpg"),
        "--image_pattern",
        {"train": 4, "test": 4},
        ["cat", "dog"],
    ),
    "PlantVillage's three renderings": (
        classes("color/{}/{}.jpg") | classes("grayscale/{}/{}.jpg"),
        "**/color/**/{label}/*",
        {"train": 4},
        ["cat", "dog"],
    ),
    "Intel's scenes": (
        splits("seg_SPLIT/seg_SPLIT/{}/{}.jpg") | each("seg_pred/seg_pred/{}.jpg"),
        "./seg_pred",
        {"train": 4, "test": 4},
        ["cat", "dog"],
    ),
    "Flowers 102": (
        each("jpg/image_0{}.jpg") | {"imagelabels.mat": "", "setid.mat": ""},
        "--exclude",
        {"train": 4},
        [],
    ),
    "ten folds": (
        classes("images/{0}/{0}_{1}.jpg")
        | {
            f"labels/{split}{fold}.txt": lines("{0}/{0}_" + f"{(fold + shift) % 2}.jpg", ("cat", "dog"))
            for fold in (1, 2)
            for shift, split in enumerate(("train", "test"))
        },
        "--exclude",
        {"train": 2, "test": 2},
        ["cat", "dog"],
    ),
    "tags parted by spaces": (
        each("train-jpg/t{}.jpg")
        | {"train_v2.csv": "image_name,tags\nt0,haze road\nt1,clear road\nt2,cloudy\nt3,clear"},
        " ",
        {"train": 4},
        ["clear", "cloudy", "haze", "road"],
    ),
    "masks in X and y": (
        classes("X_{}/{}.png", ("train", "test")) | classes("y_{}/{}.png", ("train", "test"), content=MASK),
        "--mask_pattern",
        {"train": 2, "test": 2},
        ["background", "foreground"],
    ),
    "a test folder among the classes": (
        classes("{}/{}.jpg", ("cat", "dog", "test")),
        "./test",
        {"train": 4},
        ["cat", "dog"],
    ),
    "a split in a YAML file": (
        classes("{0}/{0}{1}.jpg") | {"split.yaml": "test: [cat/cat1.jpg]"},
        "./split.yaml",
        {"train": 4},
        ["cat", "dog"],
    ),
    "a sprite pack": (
        each("PNG/ship_{}.png") | {"Spritesheet/sheet.png": PHOTO, "Vector/all.svg": "<svg/>", "Preview.png": PHOTO},
        "PNG",
        {"train": 4},
        [],
    ),
    "a folder whose name needs quoting": (
        classes("train/{}/{}.jpg") | {"it's [old] $x/a.jpg": Image.new("RGB", (8, 8))},
        "--exclude",
        {"train": 4},
        ["cat", "dog"],
    ),
}


@pytest.mark.parametrize("name", READ)
def test_a_download_is_read_with_no_flag(name):
    files, *expected = READ[name]
    found = inspect_data(write(files))
    assert [found.task, found.splits, list(found.classes)] == expected
    assert found.error is None


@pytest.mark.parametrize("name", REFUSED)
def test_every_command_of_a_refusal_runs_and_one_is_the_right_reading(cli, name):
    files, word, *expected = REFUSED[name]
    refusal = cli("inspect", write(files, "my  data"), fails=True).error
    results = {tuple(command): cli(*command).result for command in commands_in(refusal)}
    right = next(result for command, result in results.items() if word in command)
    assert [right["splits"], list(right["classes"])] == expected


@pytest.mark.parametrize(("name", "word"), [("DRIVE", "--mask_pattern"), ("CheXpert", "--uncertain_as")])
def test_the_command_that_inspect_then_recommends_trains(cli, name, word):
    refusal = cli("inspect", write(REFUSED[name][0]), fails=True).error
    found = cli(*next(command for command in commands_in(refusal) if word in command)).result
    cli(*shlex.split(found["command"])[1:], "--model", "vit-nano", "--num_hidden_layers", 1, "--max_steps", 1)
    assert cli("evaluate", "run", "--data", "data").result["num_images"] > 0  # with no flag: the run remembers them


def test_numbered_folders_with_masks_are_no_classes_unless_the_user_says_so():
    write(READ["KolektorSDD"][0])
    with pytest.raises(InputError, match=r"(?s)--layout folders.*fits segmentation"):
        inspect_data("data", task="classification")
    assert inspect_data("data", task="classification", layout="folders").splits == {"train": 10}
