"""`serve` under concurrent clients, beside `Predictor` in batches on the same photos.

python benchmarks/serving.py CLASSIFIER FOLDER

The clients run on the same cores as the server. An answer is wrong if its scores are not those of its own photo.
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from hf_vit_igpt import Predictor
from hf_vit_igpt.data.files import expand_images

NUM_ROUNDS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=5000)
    options = parser.parse_args()
    photos = [file.read_bytes() for file in expand_images(options.folder)[:160]]
    predictor = Predictor(options.model)
    expected = predictor(photos)
    opener = build_opener(ProxyHandler({}))
    command = [sys.executable, "-m", "hf_vit_igpt", "serve", options.model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server, ThreadPoolExecutor(options.clients) as clients:
        url = json.loads(server.stdout.readline())["url"]

        def is_right(number):
            index = number % len(photos)
            answer = json.load(opener.open(Request(f"{url}/predict", photos[index])))
            pairs = zip(answer["top_k"], expected[index].top_k, strict=True)
            return all(abs(found["score"] - own["score"]) < 1e-4 for found, own in pairs)

        try:
            for _ in range(NUM_ROUNDS):
                began = time.perf_counter()
                predictor(photos)
                alone = len(photos) / (time.perf_counter() - began)
                began = time.perf_counter()
                answers = list(clients.map(is_right, range(options.requests // NUM_ROUNDS)))
                served = len(answers) / (time.perf_counter() - began)
                megabytes = psutil.Process(server.pid).memory_info().rss // 2**20
                print(f"{served:.1f} a second, {served / alone:.2f}x; {answers.count(False)} wrong; {megabytes} MB")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
