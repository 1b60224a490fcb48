site_name: relayq
site_dir: build/site
strict: true
exclude_docs: "*.py\n__pycache__"
hooks: [docs/site.py]
watch: [README.md, CHANGELOG.md, relayq, tutorials]

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            show_if_no_docstring: true
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }

validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
not_in_nav: |
  /tutorials/
  /benchmarks/
  /LICENSE.md

nav:
  - Start: index.md
  - Guides:
      - guides/own-model.md
      - guides/detector.md
      - guides/streaming.md
      - guides/encoder.md
      - guides/chat.md
      - guides/accuracy.md
      - guides/service.md
      - guides/c.md
      - guides/microcontroller.md
      - guides/onnx-runtime.md
      - guides/cuda.md
  - How it works:
      - how-it-works.md
      - glossary.md
  - Reference:
      - api.md
      - cli.md
      - data.md
      - quantization.md
      - runtime.md
      - bundles.md
      - Importing:
          - ONNX: operators.md
          - Quantized ONNX: qdq.md
          - pytorch.md
          - scikit-learn.md
          - tflite.md
          - mxnet.md
      - arithmetic.md
      - ir.md
      - files.md
      - Migrating: migrating.md
  - Figures: figures.md
  - Develop:
      - architecture.md
      - extending.md
      - contributing.md
      - CHANGELOG.md
