"""What `fast` gains and costs on trained models of any family, against their own plain float32.

python benchmarks/families.py --run MODEL DATA [--run MODEL DATA ...]

int8 is calibrated on DATA's training split, and the scores are on its test split or else its validation split.
"""

import argparse
import json

from timing import print_hardware

from hf_vit_igpt import evaluate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs=2, action="append", required=True, metavar=("MODEL", "DATA"))
    options = parser.parse_args()
    print_hardware()
    for model, data in options.run:
        for calibration_data in (None, data):
            scores = evaluate(model, data, optimize="fast", calibration_data=calibration_data)
            row = {"model": model, "calibrated": bool(calibration_data), "speedup": round(scores["speedup"], 2)}
            for name, change in scores["score_change"].items():
                row[name] = {"plain": round(scores[name] - change, 4), "change": round(change, 4)}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
