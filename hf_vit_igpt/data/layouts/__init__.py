"""The layouts of a folder. Each is a published convention in a file of its own; `folders.choice` picks one."""

from .box_table import BOX_TABLE
from .class_folders import CLASS_FOLDERS
from .coco import COCO
from .cub import CUB
from .cvat import CVAT
from .file_names import FILE_NAMES
from .instance_masks import INSTANCE_MASKS
from .label_studio import LABEL_STUDIO
from .labelme import LABELME
from .market import MARKET
from .masks import MASK_FILES
from .mvtec import MVTEC
from .nnunet import NNUNET
from .oxford_pets import OXFORD_PETS
from .pairs import PAIRED_FILES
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
    COCO,
    VOC,
    YOLO,
    LABELME,
    CVAT,
    LABEL_STUDIO,
    BOX_TABLE,
    MASK_FILES,
    INSTANCE_MASKS,
    PAIRED_FILES,
    TABLE,
    FILE_NAMES,
    CLASS_FOLDERS,
    VALUE_TABLE,
    VALUE_PATHS,
    UNLABELLED,
)
