site_name: isoeval
site_dir: build/site
theme: readthedocs
exclude_docs: "*.py"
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
  - Evaluate: [evaluating.md, data.md, hub-models.md, model-files.md, metrics.md, scoring.md, many-ranks.md, sharded.md, buckets.md, resuming.md, own-loop.md, trainers.md, exporting.md, gpu.md, compiling.md]
  - Check a port: [copying-weights.md, comparing.md, locating.md, language-models.md, recordings.md, training.md, flax-keras.md, mlx.md, openvino-litert.md, faults.md]
  - Cache: [caching.md]
  - Extend: [backends.md, write-a-backend.md, layers.md, conformance.md, architecture.md, contributing.md]
  - Reference: [command-line.md, api.md, rules.md, fingerprints.md, run-format.md, compatibility.md, benchmarks.md]
