site_name: encircle
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another host.
validation:  # `mkdocs build --strict` fails on each of these.
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - migration.md
  - Devices: [android.md, apps.md, gpu.md, web.md, microcontrollers.md, ethos-u.md, one.md]
  - Models: [language-models.md, encoder-decoders.md, dynamic-shapes.md, signatures.md, other-operators.md]
  - Tasks: [quantization.md, verification.md, pipelines.md, onnx-tools.md, routes.md]
  - Reference:
      - commands.md
      - python.md
      - operators.md
      - quantization-reference.md
      - targets.md
      - forms.md
      - workarounds.md
      - limits.md
      - performance.md
      - architecture.md
