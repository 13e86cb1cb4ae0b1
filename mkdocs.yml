site_name: hf-vit-igpt
theme: readthedocs
use_directory_urls: false
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_unknown_params: false
              warnings: false
nav:
  - index.md
  - Using it: [python.md, commands.md, data.md, layouts.md, splits.md, images.md, training.md, classification.md, regression.md, anomaly.md, unlabelled.md, prelabels.md, similar.md, files.md, formats.md, devices.md, sharing.md, serving.md, speed.md]
  - Models: [transformers.md, vit.md, pooling.md, igpt.md, cvt-and-tnt.md, detection.md, segmentation.md, reid.md, restoration.md, gan.md]
  - results.md
  - reference.md
  - development.md
