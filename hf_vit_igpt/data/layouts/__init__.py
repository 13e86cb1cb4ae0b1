"""The layouts of a folder. Each is a published convention in a file of its own; `folders.choice` picks one."""

from .box_table import BOX_TABLE
from .class_folders import CLASS_FOLDERS
from .coco import COCO
from .cub import CUB
from .cvat import CVAT
from .file_names import FILE_NAMES
from .instance_masks import INSTANCE_MASKS
from .kitti import KITTI
from .label_studio import LABEL_STUDIO
from .labelme import LABELME
from .market import MARKET
from .masks import MASK_FILES
from .mvtec import MVTEC
from .nnunet import NNUNET
from .object_masks import OBJECT_MASKS
from .oxford_pets import OXFORD_PETS
from .pairs import PAIRED_FILES
from .run_length_table import RUN_LENGTH_TABLE
from .table import TABLE
from .unlabelled import UNLABELLED
from .value_paths import VALUE_PATHS
from .value_table import VALUE_TABLE
from .voc import VOC
from .yolo import YOLO

LAYOUTS = (
    MARKET,
    MVTEC,
    OXFORD_PETS,
    CUB,
    NNUNET,
    OBJECT_MASKS,
    COCO,
    VOC,
    YOLO,
    KITTI,
    LABELME,
    CVAT,
    LABEL_STUDIO,
    MASK_FILES,
    INSTANCE_MASKS,
    BOX_TABLE,
    RUN_LENGTH_TABLE,
    PAIRED_FILES,
    TABLE,
    FILE_NAMES,
    CLASS_FOLDERS,
    VALUE_TABLE,
    VALUE_PATHS,
    UNLABELLED,
)
