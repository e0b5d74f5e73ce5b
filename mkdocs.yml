site_name: consilience
strict: true
theme:
  font: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorials/1-first-fusion.md
      - tutorials/2-rare-fraud.md
      - tutorials/3-raters.md
      - tutorials/4-frozen-sensor.md
      - tutorials/5-budget.md
      - tutorials/6-web-page.md
      - tutorials/7-your-network.md
      - tutorials/8-judges.md
      - tutorials/9-drift.md
      - tutorials/10-thermometers.md
      - tutorials/11-phone.md
  - Guides:
      - guides/trust.md
      - guides/few-labels.md
      - guides/shift.md
      - guides/uncertainty.md
      - guides/evaluation.md
      - guides/numbers.md
      - guides/time.md
      - guides/prices.md
      - guides/networks.md
      - guides/belief.md
      - guides/images.md
      - guides/deploying.md
      - guides/scaling.md
      - guides/extending.md
  - Theory:
      - theory/mathematics.md
      - theory/agreement.md
      - theory/recordings.md
      - theory/publications.md
  - Reference:
      - reference/glossary.md
      - reference/fusing.md
      - reference/command-line.md
      - reference/api.md
      - reference/storage.md
      - reference/benchmarks.md
      - reference/architecture.md
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
