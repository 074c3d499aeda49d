site_name: isoeval
site_dir: build/site
theme: readthedocs
exclude_docs: generate.py
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core]
          options:
            filters: ["!^_"]
            show_source: false
            show_root_heading: true
            show_root_full_path: false
nav:
  - index.md
  - Evaluating: [evaluating.md, data.md, model-files.md, compiling.md, metrics.md, scoring.md, exporting.md, own-loop.md, trainers.md, resuming.md, many-ranks.md, gpu.md, caching.md]
  - Porting: [comparing.md, locating.md, recordings.md, training.md, copying-weights.md, faults.md]
  - Backends: [backends.md, flax-keras.md, write-a-backend.md, layers.md, conformance.md, rules.md]
  - Reference: [command-line.md, api.md, fingerprints.md, run-format.md, compatibility.md, benchmarks.md]
  - The project: [architecture.md, contributing.md]
